"""The copy holds no solution, answers in other forms pass and train a model, and a mistake gets its diagnosis."""

import ast
import inspect
import json
import re
import shutil
import subprocess
import textwrap
from pathlib import Path
from pkgutil import resolve_name

import pytest
from helpers import ROOT, TAUGHT, TINY, log, python, write_chats

import model
from exercises import build
from support import UserError

NAMES = list(build.TASKS)
ANSWERS = {  # written from the docstrings, and unlike the real code where they can be
    "model.attention_mask": """
        mask = torch.tensor([[j <= i for j in keys.tolist()] for i in queries.tolist()])
        if segments is None:
            return mask
        return ((segments[:, queries, None] == segments[:, None, keys]) & mask)[:, None]""",
    "model.attend": """
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) * q.size(-1) ** -0.5
        return torch.softmax(torch.where(mask, scores, -1e9), dim=-1) @ v""",
    "model.FeedForward.forward": """
        gate = self.gate(x)
        return self.down(gate * gate.sigmoid() * self.up(x))""",
    "model.RMSNorm.forward": """
        return (self.weight * x / (x.float().pow(2).mean(-1)[..., None] + self.eps).sqrt()).to(x.dtype)""",
    "model.rope": """
        frequencies = [cfg.rope_base ** (-2 * i / cfg.head_size) for i in range(cfg.head_size // 2)]
        angles = torch.outer(positions.float(), torch.tensor(frequencies))
        return torch.cos(angles), torch.sin(angles)""",
    "model.rotate": """
        a, b = x.float().chunk(2, -1)
        turned = torch.complex(a, b) * torch.complex(cos, sin)
        return torch.cat([turned.real, turned.imag], -1).to(x.dtype)""",
    "model.Attention.forward": """
        q, k, v = (self.split_heads(part) for part in self.qkv(x))
        q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if cache is not None:
            k, v = cache.extend(k, v)
        heads = torch.arange(q.size(1)) // self.group
        y = attend(q, k[:, heads], v[:, heads], mask)
        return self.out(torch.cat(y.unbind(1), -1))""",
    "model.Block.forward": """
        h = x + self.dropout(self.attn(self.attn_norm(x), cos, sin, mask, cache))
        return h + self.dropout(self.ffn(self.ffn_norm(h)))""",
    "train.text_rows": """
        size = -(-(len(tokens) - 1) // context)

        def take(numbers):
            windows, masks = [], []
            for number in numbers:
                places = range(number % size * context, (number % size + 1) * context + 1)
                shift = number // size * (2 * (context // 3) + 1)
                windows.append([int(tokens[(place + shift) % len(tokens)]) for place in places])
                masks.append([int(place < len(tokens)) for place in places[1:]])
            ids = torch.tensor(windows)
            return {"x": ids[:, :-1], "y": ids[:, 1:], "loss_mask": torch.tensor(masks)}

        return Rows(size, take)""",
    "model.GPT.loss": """
        counts = y != -100 if loss_mask is None else loss_mask.bool()
        surprise = -logits.float().log_softmax(-1)[counts]
        each = surprise[torch.arange(len(surprise)), y[counts]]
        each = (1 - label_smoothing) * each + label_smoothing * surprise.mean(-1)
        return each.sum() / max(1, len(each))""",
    "train.lr_factor": """
        return max(0, min((step + 1) / (warmup or 1), 1, (steps - step) / (cooldown * steps or 1)))""",
    "muon.orthogonalize": """
        X = g / frobenius_norm(g)
        for a, b, c in COEFFICIENTS:
            A = X.mT @ X
            X = a * X + b * X @ A + c * X @ A @ A
        return X""",
    "train.step": """
        from collections import Counter

        numbers = Counter()
        optimizer.zero_grad()
        for part in machine.micro_batches(batch):
            share = part["loss_mask"].sum() / batch["loss_mask"].sum()
            with machine.autocast():
                losses = loss(model, machine.put(part), args)
            (losses["loss"] * share).backward()
            numbers.update({name: share * value.detach() for name, value in losses.items()})
        machine.finish_gradients(optimizer, numbers)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.grad_clip or 1e30)
        optimizer.step()
        return {**numbers, "grad_norm": norm}""",
    "sft.pack": """
        rows = []
        for item in np.argsort(lengths)[::-1]:
            row = next((row for row in rows if sum(lengths[i] for i in [*row, item]) <= room), [])
            if not row:
                rows.append(row)
            row.append(item)
        return rows""",
    "sample.probabilities": """
        p = (logits / how.temperature).softmax(-1)
        for row in p:
            order = row.argsort(descending=True)
            row[order[how.top_k or len(row) :]] = 0
            kept = int((row[order].cumsum(0) / row.sum() < how.top_p).sum()) + 1
            row[order[kept:]] = 0
        return p / p.sum(-1, keepdim=True)""",
    "sample.draw": """
        logits = logits.float().clone()
        for row, text in zip(logits, texts):
            for token in set(text):
                row[token] *= how.repetition_penalty ** (-1 if row[token] > 0 else 1)
        if how.temperature == 0:
            return logits.argmax(-1)[:, None]
        ends = probabilities(logits, how).cumsum(-1)
        return (ends <= points * ends[:, -1:]).sum(-1, keepdim=True)""",
    "sample.generate": """
        model.eval()
        past = Past() if past is None else past
        rng, ids, special = np.random.default_rng(how.seed), prompt, list(tok.special_tokens.values())
        for count in range(how.max_tokens):
            ids = fit_context(tok, ids, model.config.context)
            x, cache = past.unread(model, ids)
            logits = model(x, cache=cache)[0][:, -1]
            for token in how.ruled_out(count, special, not_first):
                logits[0, token] = -torch.inf
            token = draw(logits, how, torch.tensor([[rng.random()]]), [ids]).item()
            yield token
            if token in special:
                return
            ids = ids + [token]""",
}
MISTAKES = [  # the function, a piece of its answer, what is put in its place, and a piece of the diagnosis
    ("attention_mask", "j <= i", "j < i", "sees itself too"),
    ("attention_mask", "in queries.tolist()", "in range(len(queries))", "need not start at 0"),
    ("attention_mask", "return mask", "return mask.float()", "True and False"),
    ("attention_mask", " & mask", "", "both not later"),
    ("attend", "scores, -1e9", "-torch.inf, scores", "the wrong way round"),
    ("attend", "dim=-1", "dim=-2", "softmax is over the keys"),
    ("attend", "-1e9", "0", "exp(0) is 1"),
    ("attend", "** -0.5", "** 0", "Divide them by sqrt(D)"),
    ("attend", "q.size(-1)", "q.size(-2)", "D is q.size(-1)"),
    ("attend", "q, k)", "k, q)", "The last query's dot products"),
    ("attend", ") @ v", ").detach() @ v.detach()", "no gradient"),
    ("attend", "return ", "", "`return` is missing"),
    ("FeedForward.forward", "gate * gate.sigmoid()", "gate.relu()", "SiLU goes on"),
    ("RMSNorm.forward", ".mean(", ".sum(", "The mean of 1 and 49"),
    ("RMSNorm.forward", " + self.eps).sqrt()", ").sqrt().add(self.eps)", "inside the root"),
    ("RMSNorm.forward", "self.weight * ", "", "Multiply by self.weight"),
    ("RMSNorm.forward", ".float()", "", "squares of `x.float()`"),
    ("RMSNorm.forward", ".to(x.dtype)", "", "has the dtype of x"),
    ("rope", "-2 * i", "-i", "The exponent is 2 i / D"),
    ("rope", "cos(angles), torch.sin", "sin(angles), torch.cos", "The cosines come first"),
    ("rotate", "x.float().chunk(2, -1)", "x[..., ::2], x[..., 1::2]", "not with its neighbour"),
    ("rotate", "(cos, sin)", "(cos, -sin)", "where the minus goes"),
    ("Attention.forward", "torch.cat(y.unbind(1), -1)", "y.reshape(x.shape)", "Bring T in front of H"),
    ("Attention.forward", "rotate(k, cos, sin)", "k", "Rotate both"),
    ("Attention.forward", "self.k_norm(k)", "k", "self.k_norm"),
    ("Attention.forward", "// self.group", "% k.size(1)", "repeat_interleave"),
    ("Attention.forward", "k, v = cache.extend(k, v)", "cache.extend(k, v)", "Extend the cache"),
    ("Block.forward", "ffn_norm(h)", "ffn_norm(x)", "the latest x"),
    ("Block.forward", "h + self.dropout", "h + ", "self.dropout"),
    ("Block.forward", "mask, cache)", "mask, None)", "Pass the cache"),
    ("Block.forward", "h = x +", "h = x; h +=", "in-place"),
    ("text_rows", "len(tokens) - 1", "len(tokens)", "only 12 targets"),
    ("text_rows", '"y": ids[:, 1:]', '"y": ids[:, :-1]', "moved on by one"),
    ("text_rows", "place < len", "place <= len", "do not count"),
    ("text_rows", "place + shift", "place", "the shift is 3"),
    ("text_rows", "place < len", "place + shift < len", "same loss_mask"),
    ("text_rows", "tensor(windows)", "tensor(windows).int()", "int64"),
    ("GPT.loss", "log_softmax", "softmax", "natural logarithm"),
    ("GPT.loss", " / max(1, len(each))", "", "not their sum"),
    ("GPT.loss", "len(each)", "y.numel()", "not by all of them"),
    ("GPT.loss", "max(1, len(each))", "len(each)", "If no position counts"),
    ("GPT.loss", "log_softmax(-1)", "softmax(-1).log()", "stay in logarithms"),
    ("GPT.loss", ".float()", "", "too large for float16"),
    ("lr_factor", "(step + 1)", "step", "count from 0"),
    ("lr_factor", "cooldown * steps", "steps", "stays at the peak"),
    ("lr_factor", "(warmup or 1)", "warmup", "ZeroDivisionError"),
    ("orthogonalize", " / frobenius_norm(g)", "", "Divide by the norm first"),
    ("orthogonalize", "COEFFICIENTS", "COEFFICIENTS[:1]", "Take every (a, b, c)"),
    ("orthogonalize", "frobenius_norm(g)", "g.norm()", "zeros must not give NaN"),
    ("orthogonalize", "frobenius_norm(g)", "(g.norm() + 1e-9)", "its own norm"),
    ("orthogonalize", "X = g / ", "X = g.float(); X /= ", "g itself stays"),
    ("step", ', "grad_norm": norm', "", "Return `numbers`"),
    ("step", ".detach()", "", "with .detach()"),
    ("step", "optimizer.step()", "", "then optimizer.step()"),
    ("step", "optimizer.zero_grad()", "", "Clear the gradients"),
    ("step", "args.grad_clip or 1e30", "args.grad_clip", "0 clips nothing"),
    ("step", "args.grad_clip or 1e30", "1e30", "Clip the gradient"),
    ("step", '"] * share)', '"])', "its share"),
    ("pack", "[::-1]", "", "longest item first"),
    ("pack", "<= room", "< room", "fill one exactly"),
    ("pack", "[*row, item]", "row", "more than it has room for"),
    ("pack", "row.append(item)", "row.append(item % 2)", "each item's index"),
    ("probabilities", "logits / how", "logits * how", "Divide the logits"),
    ("probabilities", ".sum()) + 1", ".sum()) + (how.top_p == 1)", "takes the sum past p"),
    ("probabilities", "(logits / how.temperature)", "logits.div_(how.temperature)", "as they are"),
    ("probabilities", " / row.sum()", "", "that top-k leaves"),
    ("draw", "(-1 if row[token] > 0 else 1)", "-1", "multiplies a negative one"),
    ("draw", "ends <= points", "ends < points", "never drawn"),
    ("draw", "points * ends", "torch.rand(points.shape) * ends", "no random numbers of your own"),
    ("draw", "probabilities(logits, how)", "logits.softmax(-1)", "as often as"),
    ("draw", " * ends[:, -1:]", "", "by the last end"),
    ("draw", ".float()", "", "16-bit logits"),
    ("generate", "model.eval()", "", "Call model.eval()"),
    ("generate", "ids = ids + [token]", "ids.append(token)", "prompt was changed"),
    ("generate", "ids = ids + [token]", "ids = past.read = list(ids); ids.append(token)", "reads [3, 4, 5, 6,"),
    ("generate", "past.unread", "Past().unread", "Use one `past`"),
    ("generate", "ids + [token]", "[token]", "all the ids before it"),
    ("generate", "not_first)", "[])", "ruled_out"),
    ("generate", "token in special", "False", "and then stop"),
    ("generate", "default_rng(how.seed)", "default_rng()", "same seed"),
    ("generate", "rng.random()", "0.5", "same point"),
]  # fmt: skip


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build") / "my gpt"
    build.main([str(folder)])
    return folder


@pytest.fixture
def copy(empty, folder):
    return shutil.copytree(empty, folder / "mine", symlinks=True)


def write(copy, name, body):
    path, indent = build.file_of(name, copy), "    " * name.count(".")
    before, step, rest = path.read_text("utf-8").partition(f'"""Step {NAMES.index(name) + 1}. ')
    body = textwrap.indent(textwrap.dedent(body), indent).strip()
    path.write_text(before + step + rest.replace("raise NotImplementedError", body, 1), "utf-8")


def write_all(copy):
    for name, answer in ANSWERS.items():
        write(copy, name, answer)


def marks(copy, capsys):
    with pytest.raises(SystemExit) as ended:
        build.main([str(copy), "--json"])
    return ended.value.code, json.loads(capsys.readouterr().out)


def test_the_copy_has_no_solution_and_all_the_other_code(empty):
    files = [path for path in empty.rglob("*") if path.is_file() and ".venv" not in path.parts]
    assert {path.name for path in empty.iterdir() if path.is_dir()} <= {"support", "extras", ".venv"}
    everything = "".join(path.read_text("utf-8") for path in files)
    for name in NAMES:
        function = ast.parse(textwrap.dedent(inspect.getsource(resolve_name(name)))).body[0]
        last = textwrap.dedent(inspect.getsource(resolve_name(name))).splitlines()[function.body[-1].lineno - 2 :]
        assert not re.search(r"\s+".join(re.escape(line.strip()) for line in last), everything), name
    changed = []
    for path in empty.glob("*.py"):
        ours, theirs = (ast.walk(ast.parse((home / path.name).read_bytes())) for home in (ROOT, empty))
        known = {ast.dump(node) for node in ours if isinstance(node, ast.FunctionDef)}
        changed += [node for node in theirs if isinstance(node, ast.FunctionDef) and ast.dump(node) not in known]
    assert [[type(line) for line in node.body] for node in changed] == [[ast.Expr, ast.Raise]] * len(NAMES)


def test_no_work_is_overwritten(copy):
    (copy / "model.py").write_text("mine")
    with pytest.raises(UserError, match="exists"):
        build.main([str(copy)])
    assert (copy / "model.py").read_text() == "mine"
    with pytest.raises(UserError, match="has no model.py"):
        build.main(["typo", "--check"])


def test_the_syllabus_gives_every_function_a_week():
    syllabus = (ROOT / "docs/syllabus.md").read_text("utf-8")
    assert [name for name in re.findall(r"`([\w.]+)`", syllabus) if name in NAMES] == NAMES


def test_the_check_names_the_first_that_is_not_right(copy, capsys):
    write(copy, NAMES[0], ANSWERS[NAMES[0]])
    write(copy, "sample.generate", ANSWERS["sample.generate"])  # which needs nearly all of the others
    write(copy, "sft.pack", "return []")
    with pytest.raises(SystemExit) as ended:
        build.main([str(copy), "--check"])
    printed = capsys.readouterr().out
    assert ended.value.code == 1 and re.findall(r"(\S+) +right\n", printed) == [NAMES[0], "sample.generate"]
    assert re.findall(r"(\S+) +wrong\n", printed) == ["sft.pack"] and printed.count("not yet\n") == len(NAMES) - 3
    assert f"Next is model.attend, in {copy / 'model.py'}. Read its docstring" in printed


def test_the_real_functions_pass(capsys):
    code, found = marks(ROOT, capsys)
    assert not code, found


def test_other_answers_pass_and_a_wrong_one_fails_alone(copy, capsys):
    write_all(copy)
    assert marks(copy, capsys) == (0, {name: {"right": True, "hint": ""} for name in NAMES})
    path = copy / "model.py"
    path.write_text(path.read_text("utf-8").replace("complex(cos, sin)", "complex(sin, cos)"), "utf-8")
    code, found = marks(copy, capsys)
    assert code == 1 and [name for name in found if not found[name]["right"]] == ["model.rotate"]


@pytest.mark.parametrize(("function", "old", "new", "hint"), MISTAKES, ids=[f"{m[0]}-{m[3]}" for m in MISTAKES])
def test_a_mistake_gets_its_diagnosis(function, old, new, hint, empty, folder):
    (name,) = (name for name in NAMES if name.endswith(f".{function}"))
    assert ANSWERS[name].count(old) == 1
    shutil.copy(build.file_of(name, empty), folder)
    write(folder, name, ANSWERS[name].replace(old, new))
    diagnosis = build.mistake(name, folder)
    assert hint in diagnosis and not re.search("are not (close|equal)", diagnosis)


def test_a_student_may_print_and_add_helpers(copy, capsys):
    method = """
        print("x is", x.shape)
        return self.down(self.opened(x) * self.up(x))"""
    write(copy, "model.FeedForward.forward", method)
    write(copy, "model.rotate", 'print("turning")\n' + textwrap.dedent(ANSWERS["model.rotate"]))
    with (copy / "model.py").open("a") as file:
        file.write("from torch.nn.functional import silu\nFeedForward.opened = lambda self, x: silu(self.gate(x))\n")
    _, found = marks(copy, capsys)
    assert [name for name in found if found[name]["right"]] == ["model.FeedForward.forward", "model.rotate"]


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        ("return [", r"sft.py\", line \d+\n.*SyntaxError"),
        ("return rows", r"line \d+, in pack\n +return rows\n.*NameError"),
        ("raise SystemExit", "SystemExit"),
        ("while True:\n    pass", "a loop that never ends"),
    ],
)
def test_broken_code_is_reported(body, hint, copy, monkeypatch):
    if "while" in body:
        monkeypatch.setattr(build, "SECONDS", 0.3)
    write(copy, "sft.pack", body)
    assert re.search(hint, build.mistake("sft.pack", copy), re.DOTALL)


def test_ctrl_c_ends_the_check_and_a_traceback_shows_no_solution(copy):
    write(copy, "sft.pack", "raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        build.mistake("sft.pack", copy)
    write(copy, "model.Block.forward", "return self.ffn(x[..., :3])")
    assert re.findall(r", in (\w+)\n", build.mistake("model.Block.forward", copy)) == ["forward"]


def test_an_experiment_that_was_not_undone_is_noticed(copy, monkeypatch):
    write_all(copy)
    monkeypatch.setattr(model, "rotate", lambda x, cos, sin: x)
    assert "Undo exercise" in build.mistake("model.rotate", copy)


@pytest.mark.slow
def test_the_students_code_trains_a_model_that_chats(copy):
    write_all(copy)
    chats = Path(write_chats("chats.jsonl", TAUGHT))
    program = f"""
import sys; sys.path.insert(0, "mine")
import extras.report, sample, sft, train
assert "mine" in extras.report.__file__ and "mine" in train.__file__
train.main({[*TINY, "--width=64", "--context=64", "--steps=40", "--text=text.txt"]})
sft.main(["--base=runs/base/ckpt_final.pt", "--chats={chats}", "--device=cpu"])
sample.main(["--prompt", {TAUGHT[0][0]["content"]!r}, "--temperature=0", "--device=cpu"])"""
    printed = subprocess.check_output([python(), "-c", program], encoding="utf-8")
    first, *_, last = log(key="val")
    assert last["val"] < 0.8 * first["val"] and printed.strip().endswith(TAUGHT[0][1]["content"].strip())
