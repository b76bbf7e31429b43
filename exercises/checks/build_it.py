"""The functions of `python -m exercises.build`, in teaching order, each with its check.

A check's docstring is the task, and becomes the docstring of the empty function. The student's function must first give
what the task's worked examples do, and then what the real function does. Both go from the simplest case to the whole
task, so the first that fails shows which part is wrong. Where several answers are right, a property is checked.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import matrix_norm

from exercises.checks import Task, agree, close, expect, random_batch, random_model, shaped
from model import GPT, Config, rope
from sample import Sampling, probabilities
from support.machine import Machine, can_cache
from tokenizer import Tokenizer
from train import Training, next_token_loss

POSITIONS = torch.arange(4)
CAUSAL = POSITIONS[:, None] >= POSITIONS
COS, SIN = rope(POSITIONS, Config(head_size=16))
ONLY_EXAMPLES = "Your code is right for the examples, but not for other numbers and sizes. Read the docstring again."


def random(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def mask_and_cache() -> Any:
    """A mask that hides nothing, however many keys there are, and a cache of 4 earlier positions."""
    cache = random_model().new_cache()[0]
    cache.extend(*torch.randn(2, 2, 2, 4, 16))
    return CAUSAL[:, :1], cache


def attention_mask(task: Task) -> None:
    """Which positions may attend to which (chapter 2): a tensor that is True where a query may see a key.

    queries    (Q): the positions of the queries, such as 0 1 2 3. With a KV cache, only the last few, such as 2 3
    keys       (K): the positions of the keys, which are 0 to K - 1
    segments   None, or (B, K or more): which conversation each position of each row is in (chapter 7)

    A query sees the keys at its own position and earlier. Without segments, return (Q, K): a row for each query.
    With segments, a query sees only keys of its own conversation. Return (B, 1, Q, K), where the 1 is for the heads.

    Useful: comparing a column, `queries[:, None]`, with a row gives a table. `segments[:, queries]` is (B, Q).

    A query is a row, and sees itself too. Here 1 stands for True:
    >>> attention_mask(torch.arange(3), torch.arange(3))
    [[1, 0, 0], [1, 1, 0], [1, 1, 1]]

    The queries need not start at 0, so compare their positions with those of the keys:
    >>> attention_mask(torch.tensor([2, 3]), torch.arange(4))
    [[1, 1, 1, 0], [1, 1, 1, 1]]

    With segments, a key must be both not later and in the query's own conversation:
    >>> attention_mask(torch.arange(1, 4), torch.arange(4), torch.tensor([[1, 1, 2, 2], [1, 2, 2, 2]]))
    [[[[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]], [[[0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1]]]]

    While a model writes, `segments` is longer than the text so far. So pick out the keys' too: `segments[:, keys]`.
    >>> attention_mask(torch.tensor([2]), torch.arange(3), torch.tensor([[0, 1, 1, 1, 1]]))
    [[[[0, 1, 1]]]]
    """
    agree(task.yours(POSITIONS, POSITIONS), CAUSAL, "The mask must hold True and False, as a comparison gives them.")


def attend(task: Task) -> None:
    """For each query, a mean of the values, weighted by how well their keys match the query (chapter 2).

    q is (B, H, Q, D). k and v are (B, H, K, D), and K may be more than Q. Return (B, H, Q, D).
    mask is (Q, K) or (B, 1, Q, K), and is True where a query may see a key.

    1. An attention score is the dot product of a query and a key, divided by sqrt(D).
    2. Where the mask is False, the score becomes -inf.
    3. A softmax turns each query's scores into weights that add up to 1, and those weigh the values.

    Useful: `@`, `.mT`, `softmax` and `masked_fill`. Do without torch's own attention.

    These are the queries and keys of chapter 2. With these values, attention returns its weights:
    >>> q = torch.tensor([[[[0.0, 2, 0, 0], [1, 0, 1, 0], [0, 2, 1, 0]]]])
    >>> v = torch.eye(3, 4)[None, None]
    >>> k, everything = 2 * v, torch.ones(3, 3) == 1

    Equal scores give equal weights. NaN means that the mask is the wrong way round: `masked_fill` fills at True.
    >>> attend(0 * q, k, v, everything)[0, 0, 0]
    [0.3333, 0.3333, 0.3333, 0]

    The softmax is over the keys, the last dimension, so that each query's weights add up to 1:
    >>> attend(q, k, v, everything).sum(-1)
    [[[1, 1, 1]]]

    Leave the tensors that you are given as they are. Write `q = q / ...`, and not `q /= ...`:
    >>> q[0, 0, 0]
    [0, 2, 0, 0]

    A masked score is -inf before the softmax. A score of 0 would still get a weight, as exp(0) is 1:
    >>> attend(0 * q, k, v, everything.tril())[0, 0, 1]
    [0.5, 0.5, 0, 0]

    The last query's dot products with the keys are 0, 4 and 2. Divide them by sqrt(D), where D is q.size(-1):
    >>> attend(q, k, v, everything.tril())[0, 0, 2]
    [0.09, 0.6652, 0.2447, 0]
    """
    k, v = random(2, 3, 4, 16), random(2, 3, 4, 16)
    mask = CAUSAL[2:].view(2, 1, 1, 4)
    task.compare("Use the mask as it is given, and read every size from the tensors.", random(2, 3, 1, 16), k, v, mask)


def feed_forward(task: Task) -> None:
    """SwiGLU (chapter 3): (B, T, C) to (B, T, C).

    Put x through both `self.gate` and `self.up`. Apply SiLU to the gate's result, multiply the two channel by channel,
    and put the product through `self.down`. Useful: `F.silu`.
    """
    ffn = task.module("blocks.0.ffn")
    task.compare("SiLU goes on the gate's result alone, which then multiplies that of `up`.", ffn, random(2, 4, 32))


def rms_norm(task: Task) -> None:
    """Divide each vector by its root mean square, and then scale it (chapter 3).

    The vectors lie along the last dimension of x, which may have any number of others. Divide each by
    sqrt(the mean of its squares + `self.eps`), and multiply by `self.weight`, which has a number for each channel.
    x may have 16 bits, so take the mean of `x.float()`, and end with `.to(x.dtype)`. Useful: `keepdim=True`.

    A new weight is all ones. The mean of 1 and 49 is 25, so divide each row by its own root, 5. Subtract nothing:
    >>> RMSNorm(2, eps=0)(torch.tensor([[1.0, 7], [10, 70]]))
    [[0.2, 1.4], [0.2, 1.4]]

    eps belongs inside the root, which is now the root of 25 + 75:
    >>> RMSNorm(2, eps=75)(torch.tensor([[1.0, 7]]))
    [[0.1, 0.7]]

    The square of 700 is too large for float16, so take the squares of `x.float()`:
    >>> x = torch.tensor([[100.0, 700]]).half()
    >>> RMSNorm(2, eps=0)(x)
    [[0.2, 1.4]]

    The result has the dtype of x, so end with `.to(x.dtype)`:
    >>> RMSNorm(2, eps=0)(x).dtype == torch.float16
    True
    """
    hint = "Multiply by self.weight, and take the mean along the last dimension, however many there are."
    task.compare(hint, task.module("norm"), random(2, 3, 4, 32))


def angles(task: Task) -> None:
    """The angles of rotary position embedding (chapter 3). Return their cosines and their sines, each (T, D/2).

    positions is (T), and need not start at 0. D is `cfg.head_size`. Pair i of a head's channels, from 0 to D/2 - 1, has
    the frequency 1 / `cfg.rope_base` ** (2 i / D). An angle is a position times a frequency.
    Useful: `torch.arange`. Pass `device=positions.device`, so that your code also runs on a GPU.
    You may leave out `cfg.rope_scaling`, which only an imported Llama 3 has.

    The first frequency is 1, so the first angle is the position. The cosines come first:
    >>> rope(torch.tensor([0, 3]), Config(head_size=2))[0]
    [[1], [-0.99]]

    The exponent is 2 i / D, so here the frequencies are 1 and 0.1. These are the sines of 3 and 0.3:
    >>> rope(torch.tensor([3]), Config(head_size=4, rope_base=100))[1]
    [[0.1411, 0.2955]]
    """
    task.compare(ONLY_EXAMPLES, POSITIONS, Config())


def rotate(task: Task) -> None:
    """Turn each pair of channels by its angle (chapter 3): (a, b) becomes (a cos - b sin, a sin + b cos).

    x is (B, H, T, D), and cos and sin are (T, D/2). Channel i pairs with channel i + D/2, so the first half of x holds
    every a, and the second half every b. Return a new tensor, laid out in the same way, and end with `.to(x.dtype)`.
    Useful: `chunk` and `torch.cat`.

    Channel i pairs with channel i + D/2, not with its neighbour. Here the pair (2, 4) is turned by half a circle:
    >>> x = torch.tensor([[[[1.0, 2, 3, 4]]]])
    >>> rotate(x, torch.tensor([[1.0, -1]]), torch.zeros(1, 2))
    [[[[1, -2, 3, -4]]]]

    x itself stays as it is:
    >>> x
    [[[[1, 2, 3, 4]]]]

    A quarter turn makes (a, b) into (-b, a). Mind where the minus goes, and make both halves from the old a and b:
    >>> rotate(x, torch.zeros(1, 2), torch.ones(1, 2))
    [[[[-3, -4, 1, 2]]]]
    """
    x = random(2, 3, 4, 16)
    expect(not close(task.real(x, COS, SIN), x), "Undo exercise 9 first: yours is compared with flatgpt's own rotate.")
    task.compare(ONLY_EXAMPLES, x, COS, SIN)


def attention(task: Task) -> None:
    """Multi-head attention (chapters 2 and 3): (B, T, C) to (B, T, C).

    1. `self.qkv(x)` returns three tensors: q, k and v. `self.split_heads` gives each the shape (B, heads, T, D).
    2. Put q through `self.q_norm` and k through `self.k_norm`, and then `rotate` both.
    3. If the cache is not None, `k, v = cache.extend(k, v)` puts those of earlier positions in front (chapter 8).
    4. k and v may have fewer heads than q. Repeat each of theirs `self.group` times in a row: 0 0 1 1, not 0 1 0 1.
    5. `self.attend(q, k, v, mask)` gives (B, H, T, D).
    6. Put each position's heads side by side, as (B, T, H * D), and put the result through `self.out`.

    Useful: `repeat_interleave`, `transpose` and `flatten`.
    """
    layer, x = task.module("blocks.0.attn", qk_norm=False), random(2, 4, 32)
    hint = "Bring T in front of H before you join the heads, and end with self.out."
    task.compare(hint, layer, x, COS[0], SIN[0], CAUSAL, None)  # with the angles of position 0, nothing is turned
    inputs = (x, COS, SIN, CAUSAL, None)
    task.compare("Rotate both q and k, but not v.", layer, *inputs)
    hint = "q goes through self.q_norm and k through self.k_norm, before they are rotated."
    task.compare(hint, task.module("blocks.0.attn"), *inputs)
    grouped = task.module("blocks.0.attn", heads=4, kv_heads=2, head_size=16)
    task.compare("Repeat each head of k and v in a row, as repeat_interleave does: 0 0 1 1.", grouped, *inputs)
    hint = "Extend the cache after k is rotated, and attend to the k and v that it returns."
    task.compare(hint, layer, x, COS, SIN, *mask_and_cache())


def block(task: Task) -> None:
    """One block of the transformer (chapter 3): (B, T, C) to (B, T, C). The block adds to x twice.

    1. Put x through `self.attn_norm`, `self.attn` and `self.dropout`, and add the result to x.
    2. Put the new x through `self.ffn_norm`, `self.ffn` and `self.dropout`, and add the result to the new x.

    `self.attn` also takes cos, sin, mask and cache. Write `x = x + ...`: `+=` would overwrite what autograd needs.
    """
    layer, inputs = task.module("blocks.0"), (random(2, 4, 32), COS, SIN)
    hint = "Each part reads the latest x through its own norm, and its result is added to that x, not to the norm's."
    task.compare(hint, layer, *inputs, CAUSAL)
    hint = "Put what each part adds through self.dropout, but never x itself."
    task.compare(hint, task.module("blocks.0", dropout=1).train(), *inputs, CAUSAL)
    task.compare("Pass the cache on to self.attn.", layer, *inputs, *mask_and_cache())


def text_rows(task: Task) -> None:
    """Cut a text, which is an array of N ids, into rows to learn from (chapters 4 and 6). Return `Rows(size, take)`.

    A row is a window of context + 1 tokens: x is all but its last, and y all but its first. 5 8 2 9 gives x = 5 8 2 and
    y = 8 2 9. A token's place is its index in the text, from 0 to N - 1. Row r begins at place r * context.
    `size` is the fewest rows in which all tokens but the first are a y.

    `take(numbers)` is a function that you define in here. `take` gets a NumPy array of B row numbers, and returns
    {"x": ..., "y": ..., "loss_mask": ...}: three tensors of the shape (B, context), of which x and y are int64.

    1. The last row may run past the end of the text, and then goes on from the start. Its loss_mask is False wherever
       the place of y is N or more. Everywhere else, loss_mask is True.
    2. The numbers run on over the epochs, or passes through the text: `epoch, r = divmod(number, size)`.
       With the same cuts in every epoch, a token would always be learned from the same few tokens before it. So each
       epoch moves the cuts on by about two thirds of a row: shift = 2 * (context // 3) + 1. The shift is odd, so with a
       context such as 256 the cuts are slow to repeat. Read each token from the index (place + epoch * shift) % N.
       The loss_mask goes by the place alone, without the shift.

    The text may be huge, so pick the windows out first, and only then convert them, with `.astype(np.int64)`.

    13 tokens have only 12 targets, which need 3 rows of 4, or 3 rows of 5:
    >>> text = np.arange(13, dtype=np.uint16)
    >>> text_rows(text, 4).size, text_rows(text, 5).size
    (3, 3)

    Row r begins at r * context, and y is x moved on by one token:
    >>> take = text_rows(text, 5).take
    >>> take(np.array([1, 0]))["y"]
    [[6, 7, 8, 9, 10], [1, 2, 3, 4, 5]]

    The last row has the targets 11 12 0 1 2, and those that have gone round to the start do not count:
    >>> take(np.array([2]))["loss_mask"]
    [[1, 1, 0, 0, 0]]

    The numbers 3 and 6 are row 0 of the epochs 1 and 2, and the shift is 3:
    >>> take(np.array([3, 6]))["x"]
    [[3, 4, 5, 6, 7], [6, 7, 8, 9, 10]]
    """
    rows = task.through(lambda text_rows, tokens: text_rows(tokens, 8).take(np.arange(9)))
    tokens = np.arange(50, 70, dtype=np.uint16)
    rows.compare("The shift moves the tokens, but every epoch has the same loss_mask.", tokens)
    expect(rows.yours(tokens)["y"].dtype == torch.int64, "x and y must be tensors of int64.")


def loss(task: Task) -> None:
    """Cross-entropy (chapter 4): the mean of -ln(the probability that the logits give the target), as a tensor.

    logits is (B, T, V) or (N, V), and may have 16 bits: begin with `.float()`. y and loss_mask are (B, T) or (N).

    1. The mean is over the positions where loss_mask is 1 or True. If loss_mask is None, it is over those where y is
       not -100, which is no id. If no position counts, the loss is 0.
       You may assume that y is never -100 where loss_mask is 1.
    2. With label smoothing s, a position's loss is (1 - s) times its usual one, plus s times the mean of
       -ln(probability) over all V ids.

    Useful: `log_softmax` and `gather`. `gather` fails on -100, so give it `y.clamp(min=0)`, and leave those positions
    out afterwards. `F.cross_entropy` is allowed, but you learn more without it.

    The softmax of 2 1 0 is 0.665 0.245 0.090. Take minus the natural logarithm of the target's entry:
    >>> loss, logits, y = GPT(Config()).loss, torch.tensor([[2.0, 1, 0], [2, 1, 0]]), torch.tensor([1, 0])
    >>> loss(logits[:1], y[:1])
    1.4076

    The loss is the mean of the positions' losses, here 1.4076 and 0.4076, and not their sum:
    >>> loss(logits, y)
    0.9076

    Use the loss mask, and divide by the number of positions that count, not by all of them:
    >>> loss(logits, y, torch.tensor([0, 1]))
    0.4076

    If no position counts, divide by 1:
    >>> loss(logits, y, torch.tensor([False, False]))
    0

    Large logits make exp overflow, and small probabilities round to 0. So stay in logarithms, with `log_softmax`:
    >>> loss(1000 * logits, y)
    500

    This loss is too large for float16, so begin with `logits.float()`:
    >>> loss(torch.tensor([[40000.0, -40000]]).half(), y[:1])
    80000

    Without a loss mask, a target of -100 does not count:
    >>> loss(logits, torch.tensor([1, -100]))
    1.4076

    With label smoothing, this is 0.7 * 0.4076 + 0.3 * the mean of 0.4076, 1.4076 and 2.4076:
    >>> loss(logits[1:], y[1:], None, 0.3)
    0.7076
    """
    _, y, mask = random_batch().values()
    hint = "With (B, T, V) logits, every position that counts weighs the same, whichever row it is in."
    task.compare(hint, task.module(""), random(2, 4, 50), y, mask, 0.1)


def lr_factor(task: Task) -> None:
    """The schedule (chapter 5): the share of the peak learning rate at this step, which counts from 0.

    Return the lowest of these three, but never below 0:

    1. The warm-up, (step + 1) / warmup.
    2. The peak, 1.
    3. The cool-down, (steps - step) / (cooldown * steps), which falls from 1 to 0 in the last `cooldown * steps` steps.

    The steps count from 0, so `step=3` is the fourth of these 10 steps of warm-up:
    >>> lr_factor(3, steps=100, warmup=10, cooldown=0.4)
    0.4

    Between the warm-up and the cool-down, the rate stays at the peak:
    >>> lr_factor(30, steps=100, warmup=10, cooldown=0.4)
    1

    Of the 40 steps of this cool-down, 10 are left:
    >>> lr_factor(90, steps=100, warmup=10, cooldown=0.4)
    0.25

    The share is never below 0:
    >>> lr_factor(120, steps=100, warmup=10, cooldown=0.4)
    0

    A run may have no warm-up or no cool-down, so divide by at least 1:
    >>> lr_factor(0, steps=100, warmup=0, cooldown=0)
    1
    """
    task.compare("Where the warm-up and the cool-down overlap, the lower one counts.", 8, 10, 20, 1.0)


def orthogonalize(task: Task) -> None:
    """Newton-Schulz iteration (chapter 5): keep each matrix's directions, and bring its singular values near to 1.

    g is (..., rows, columns): one matrix, or a stack of them. Return a new tensor of the same shape and dtype.

    1. Divide each matrix by its own `frobenius_norm`, below, so that no singular value is above 1.
       `frobenius_norm` never returns 0, which matters: at the first step, most gradients are all zeros.
    2. For each (a, b, c) of COEFFICIENTS in turn, with A = X X^T, X becomes a X + b A X + c A A X.

    Use `@` and `.mT`, which work on stacks. It is faster to transpose a tall matrix first, and back at the end.
    You may ignore the argument `float32`, and always compute in float32.

    Divide by the norm first, or a large matrix explodes. Here 1 stands for True:
    >>> g = torch.tensor([[30.0, 40, 0], [3, 4, 2]])
    >>> orthogonalize(g).abs().max() < 2
    1

    g itself stays as it is. `g.float()` may be g itself, so write `X = X / ...`, and not `X /= ...`:
    >>> g
    [[30, 40, 0], [3, 4, 2]]

    Take every (a, b, c), and make A anew each time. The singular values, which are 50 and 2, both end near 1:
    >>> (torch.linalg.svdvals(orthogonalize(g)) - 1).abs() < 0.35
    [1, 1]

    A matrix of zeros must not give NaN, so divide by `frobenius_norm`:
    >>> orthogonalize(0 * g).isfinite().all()
    1
    """
    g = torch.randn(2, 4, 9)
    g[1] /= 1e4
    for hint, stack in ("Each matrix of a stack has its own norm.", g), ("A tall matrix comes out wrong.", g.mT):
        U, _, Vt = torch.linalg.svd(stack, full_matrices=False)
        error = shaped(task.yours(stack.clone()), *stack.shape) - U @ Vt
        expect(matrix_norm(error.nan_to_num(9), 2).max() < 0.35, f"{hint} The result should be near to U V^T.")


def step(task: Task) -> None:
    """One update of the weights (chapter 6). Return `numbers`, a dictionary of the tensors to log, which starts empty.

    1. `machine.micro_batches(batch)` gives the batch in one or more parts. For each `micro_batch`:
       a. Inside `with machine.autocast():`, call `losses = loss(model, machine.put(micro_batch), args)`.
          `losses` is a dictionary of tensors, and `losses["loss"]` is the one to minimise.
       b. A batch has `batch["loss_mask"].sum()` targets. The micro-batch's share is its own targets divided by the
          whole batch's. A batch may have no targets, so divide by at least 1.
       c. Multiply `losses["loss"]` by the share, and call `backward`. The gradients add up by themselves.
       d. For each name in `losses`, add `share * losses[name].detach()` to `numbers[name]`, which starts at 0.
    2. Call `machine.finish_gradients(optimizer, numbers)`, which has work to do only on GPUs.
    3. Clip the gradient with `torch.nn.utils.clip_grad_norm_(model.parameters(), largest)`, and put the norm that the
       call returns in `numbers["grad_norm"]`. `largest` is `args.grad_clip`, but a grad_clip of 0 means `math.inf`.
    4. Let the optimizer step, and clear the gradients.
    """
    batch = random_batch()

    def trained(step: Any, model: GPT, steps: int = 1, clip: float = 1e9, rows: int = 2) -> Any:
        machine = Machine("cpu", "float32")
        machine.micro_batch = rows
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):
            numbers = step(model, optimizer, batch, next_token_loss, Training(grad_clip=clip), machine)
        return numbers, model.state_dict()

    runs, model = task.through(trained), random_model()
    numbers, _ = runs.yours(random_model())
    expect(set(numbers) == {"loss", "grad_norm"}, 'Return `numbers`, with the entries of `losses` and "grad_norm".')
    runs.compare("Call backward and then optimizer.step(), and log the loss and the gradient's norm.", model)
    expect(
        not numbers["loss"].requires_grad, "Log each loss with .detach(), or `numbers` keeps autograd's graph alive."
    )
    runs.compare("A grad_clip of 0 clips nothing. Pass math.inf then: clipping to 0 erases the gradient.", model, 1, 0)
    runs.compare("The second step is wrong. Clear the gradients, or they add up: optimizer.zero_grad().", model, 2)
    runs.compare("Clip the gradient after the backward pass, and before the optimizer's step.", model, 1, 0.1)
    runs.compare("Weigh each micro-batch's loss and numbers by its share, and step once, at the end.", model, 1, 1e9, 1)


def pack(task: Task) -> None:
    """Put items of these lengths into few rows (chapter 7). Return the rows, each a list of indices into `lengths`.

    Every item is in exactly one row, and a row's lengths add up to at most `room`. No item is longer than `room`.
    Take the longest item first, and put each into the fullest row that still has room for it, or else into a new one.
    With room for 10, the lengths [3, 8, 1, 6] may give [[1], [3, 0, 2]]. Any way that packs about as well is right.

    Trying every row for every item passes the check, but is quadratic: 70,000 items take minutes. To be quick, keep a
    sorted list, `free`, with a pair (room left, row number) for each row. `bisect.bisect_left(free, (length, 0))` finds
    the fullest row with enough room, or is `len(free)` if there is none. Pop the pair, and `bisect.insort` the new one.
    """
    for lengths in [], [3, 3, 3, 7, 7, 7], torch.randint(1, 11, [200]).tolist():
        rows = task.yours(list(lengths), 10)
        expect(sorted(sum(rows, [])) == list(range(len(lengths))), "The rows must hold each item's index, just once.")
        for row in rows:
            expect(0 < sum(lengths[item] for item in row) <= 10, "A row is empty, or holds more than it has room for.")
        hint = "There are too many rows. Take the longest item first, try every row, and let an item fill one exactly."
        expect(len(rows) <= 1.05 * len(task.real(lengths, 10)), hint)


def top_p(task: Task) -> None:
    """Logits (B, V) to probabilities (B, V), of which each row adds up to 1 (chapter 8). In this order:

    1. Divide the logits by `how.temperature`, which is above 0 here.
    2. If `how.top_k` is above 0 and below V, keep only that many of each row's likeliest tokens.
    3. If `how.top_p` is below 1, take the softmax of what is left. Keep the fewest of the likeliest tokens whose
       probabilities add up to at least top_p.
    4. Take the softmax. A token that is not kept has the logit -inf, and so the probability 0.

    Useful: `topk`, `sort`, which also returns where each value came from, `cumsum` and `scatter`. A loop is fine too.

    Divide the logits by the temperature before the softmax. A temperature of 0.5 squares each probability:
    >>> logits = torch.tensor([[0.1, 0.6, 0.25, 0.05]]).log()
    >>> probabilities(logits, Sampling(temperature=0.5))
    [[0.023, 0.8276, 0.1437, 0.0057]]

    Leave the logits that you are given as they are. Write `logits = logits / ...`, and not `logits /= ...`:
    >>> logits.exp()
    [[0.1, 0.6, 0.25, 0.05]]

    Top-k keeps the k likeliest, scaled to add up to 1:
    >>> probabilities(logits, Sampling(temperature=1, top_k=2))
    [[0, 0.7059, 0.2941, 0]]

    Top-p also keeps the token that takes the sum past p, and each probability goes back to its own id:
    >>> probabilities(logits, Sampling(temperature=1, top_p=0.9))
    [[0.1053, 0.6316, 0.2632, 0]]

    Top-p goes by the probabilities that top-k leaves, and a top_k of V or more keeps all:
    >>> [probabilities(logits, Sampling(temperature=1, top_k=k, top_p=0.7))[0, 1].item() for k in (2, 9)]
    [1, 0.7059]
    """
    hint = "Each row has its own cuts, and top-p goes by the probabilities after the temperature."
    task.compare(hint, torch.randn(9, 20), Sampling(top_k=9, top_p=0.7))


def draw(task: Task) -> None:
    """Choose the next token (chapter 8): logits (B, V) to an id for each row, as (B, 1) of int64.

    1. The logits may have 16 bits, which are too coarse to draw with. So begin with `logits = logits.float()`.
    2. If `how.repetition_penalty` is not 1, `texts` has a list for each row, of the ids in its text so far. Penalise
       each such id once, however often it came: divide a positive logit by the penalty, and multiply a negative one.
    3. If `how.temperature` is 0, take the id with the largest logit.
    4. Otherwise draw by `probabilities(logits, how)`. Use no random numbers but `points`, which is (B, 1), from 0 to
       just under 1. Lay a row's probabilities end to end, and take the id on which the row's point falls.
       Rounding may leave the last end short of 1, so first multiply the point by the last end.
       An id whose probability is 0 must never be drawn, not even by the point 0.

    Useful: `cumsum`, and the number of ends that are not above the point. For a GPU, use `points.to(logits.device)`.

    A temperature of 0 takes each row's largest logit, and the result is a column:
    >>> logits, points = torch.tensor([[3.0, 2], [-2, -3], [3, 1]]), torch.zeros(3, 1)
    >>> draw(logits, Sampling(temperature=0), points)
    [[0], [0], [0]]

    The penalty divides a positive logit, multiplies a negative one, and does so once: to 1.5, -4 and 1.5.
    >>> draw(logits, Sampling(temperature=0, repetition_penalty=2), points, [[0], [0], [0, 0]])
    [[1], [1], [0]]

    0.2 0.5 0.3 end at 0.2 0.7 1.0, so the points 0.4 and 0.6 fall on the id 1. Use no random numbers of your own:
    >>> logits = torch.tensor([[0.2, 0.5, 0.3], [0.2, 0.5, 0.3]]).log()
    >>> draw(logits, Sampling(temperature=1), torch.tensor([[0.4], [0.6]]))
    [[1], [1]]

    An id of probability 0 is never drawn, so a point that is just at an end belongs to the next id:
    >>> draw(torch.tensor([[0.0, 1, 0]]).log(), Sampling(), torch.zeros(1, 1))
    [[1]]

    Even the largest point gives one of these 50 ids, which are 0 to 49. Multiply the point by the last end:
    >>> draw(torch.randn(999, 50), Sampling(), torch.full((999, 1), 1 - 2**-24)).max() < 50
    1
    """
    logits, how = torch.randn(1, 5), Sampling(top_k=3)
    points = torch.arange(1000)[:, None] / 1000
    ids, again = (task.yours(logits.repeat(1000, 1), how, points) for _ in range(2))
    expect(ids.equal(again), "Use `points`, and no random numbers of your own.")
    error = ids[:, 0].bincount(minlength=5) / 1000 - probabilities(logits, how)
    expect(error.abs().max() < 0.01, "Evenly spread points should draw each id as often as `probabilities` says.")
    coarse = torch.randn(1000, 50).bfloat16()
    hint = "With 16-bit logits, other ids are drawn. Begin with `logits = logits.float()`."
    agree(task.yours(coarse, Sampling(), points), task.yours(coarse.float(), Sampling(), points), hint)


def generate(task: Task) -> None:
    """Yield the ids that follow a prompt, one at a time, as Python ints (chapter 8).

    First call `model.eval()`, make a `Past()` if `past` is None, and make `rng = np.random.default_rng(how.seed)`.
    The text so far, `ids`, begins as `fit_context(tok, prompt, model.config.context)`. Do not change `prompt` itself.
    `special` is a list of the values of `tok.special_tokens`. Then, for each `count` from 0 to `how.max_tokens` - 1:

    1. `x, cache = past.unread(model, ids)` gives what the model has yet to read, and the KV cache of the rest.
       `logits, _ = model(x, cache=cache, at=LAST)` gives the logits of the next token, as (1, V).
    2. `how.ruled_out(count, special, not_first)` lists ids that may not come now. Set their logits to -inf.
    3. `draw` a token, with [ids] as its texts, and a new point: `torch.from_numpy(rng.random((1, 1), np.float32))`.
    4. Yield the token. If the token is special, stop after yielding it.
    5. Make a new list: `ids = fit_context(tok, ids + [token], model.config.context)`. Never `ids.append(token)`: the
       old list may be the caller's prompt, and `past` keeps the old list to know what the model has read.
       If the new `ids` is still longer than the context, stop.
    """
    tok = Tokenizer.train(["a cat"], 300)
    model = random_model(vocab=len(tok))
    texts = task.through(lambda generate, *inputs: list(generate(model, tok, *inputs)))
    greedy = Sampling(max_tokens=9, min_tokens=9, temperature=0)
    texts.compare("Yield max_tokens ids, each drawn from the prompt and all the ids before it.", [1, 2, 3], greedy)
    texts.compare("Set the logits of how.ruled_out(...) to -inf.", [1], greedy, None, range(250))
    ordinary = range(min(tok.special_tokens.values()))
    texts.compare("Yield a special token too, and then stop.", [1], Sampling(temperature=0), None, ordinary)
    texts.compare("Put the prompt, and the text after each token, through fit_context.", [1, 2, 3] * 20, greedy)
    how = Sampling(max_tokens=20, min_tokens=20, temperature=100, seed=0)
    ids = texts.yours([1], how)
    expect(ids == texts.yours([1], how), "The same seed must give the same text: make rng from how.seed.")
    expect(len(set(ids)) > 9, "Every token is drawn with the same point. Make rng once, before the loop.")

    prompt = [1, 2, 3]
    read = []  # how many tokens the model is given at each call
    model.embed.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    model.train()
    texts.yours(prompt, greedy)
    expect(not model.training, "Call model.eval() first, or dropout stays on while the model writes.")
    remedy = "Make a new list, `ids + [token]`: `append` and `+=` change the old one."
    expect(prompt == [1, 2, 3], f"The caller's prompt was changed. {remedy}")
    if can_cache(model):  # an experiment in model.py may have ruled the cache out
        hint = f"The model reads {read} tokens, where the KV cache needs 3 and then 1 at a time. Use one `past`."
        expect(read == [3] + [1] * 8, f"{hint} {remedy}")


TASKS = {
    "model.attention_mask": attention_mask,
    "model.attend": attend,
    "model.FeedForward.forward": feed_forward,
    "model.RMSNorm.forward": rms_norm,
    "model.rope": angles,
    "model.rotate": rotate,
    "model.Attention.forward": attention,
    "model.Block.forward": block,
    "train.text_rows": text_rows,
    "model.GPT.loss": loss,
    "train.lr_factor": lr_factor,
    "muon.orthogonalize": orthogonalize,
    "train.step": step,
    "sft.pack": pack,
    "sample.probabilities": top_p,
    "sample.draw": draw,
    "sample.generate": generate,
}
