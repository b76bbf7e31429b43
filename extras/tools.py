"""Tool use: the model writes a call, this program runs it, and the model reads the result.

    python -m extras.tools --base runs/chat/ckpt_final.pt --out runs/tool       # teach it a calculator
    python -m extras.tools --ckpt runs/tool/ckpt_final.pt                       # chat, with the calls shown
    python -m extras.tools --ckpt runs/mine/ckpt_final.pt --tools my_tools.py   # with your own functions

A small model cannot multiply, but it can learn when to ask, and how to copy (Schick et al. 2023, arXiv:2302.04761).
This is also called function calling. Nothing in the model changes: a call is a reply like any other, and its result
is one more turn.

    user        What is 4821 * 37?
    assistant   {"name": "calc", "arguments": {"text": "4821 * 37"}}      learned
    tool        178377                                                    only read
    assistant   It is 178377.                                             learned

The loss mask is 0 on the tool's turn, or the model would learn to make results up.

Whoever writes to a model can steer what it writes, which is prompt injection. So a call is data, and never code: it is
parsed as JSON, and its name is looked up in a table of the functions that you have offered.
"""

import inspect
import json
import operator
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import sample
import sft
from extras import users_file
from support import UserError, chats, checkpoint, demo, files, terminal
from support.console import command, note, run_script, show
from support.flags import Count, File, MachineSettings, Temperature, flag
from support.machine import for_sampling
from support.readers.messages import written
from support.replies import turn
from support.saving import FINAL
from tokenizer import Chat

Tools = dict[str, Callable]  # by the names that the model may call
TEACHING = {"base", "steps", "out"}  # with any of these flags, it teaches
MOST_CALLS = 8  # for one question: a model may never stop calling
LONGEST_RESULT = 2000  # in characters


@dataclass(frozen=True)
class Settings(sample.Sampling, MachineSettings):
    # Chatting
    ckpt: str = "runs/tool/ckpt_final.pt"  # the checkpoint
    tools: File | None = None  # a Python file whose public functions the model may call; without it, the calculator
    system: str | None = None  # the system text; without it, the one that the model was tuned with
    prompt: str | None = None  # answer this one question
    temperature: Temperature = 0.3  # divides the logits, and 0 takes the likeliest token
    # Teaching
    base: str = "runs/chat/ckpt_final.pt"  # teach this model to call the calculator, with sft.py
    steps: Count = 700  # updates to make
    out: str = "runs/tool"  # the folder of checkpoints and log.jsonl


# ---- 1. The tools

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow}


def calc(text: str) -> Decimal:
    """Two numbers, and a sign between them. A Decimal keeps 28 digits, so a huge power overflows at once."""
    found = re.fullmatch(r"(?!-.*\*\*)(-?[\d.]+) *(\*\*|[-+*/]) *(-?[\d.]+)", text)  # -2 ** 2 is not (-2) ** 2
    if not found:
        raise ValueError("write it like 2 * 3")
    a, sign, b = found.groups()
    return OPERATIONS[sign](Decimal(a), Decimal(b))


CALCULATOR: Tools = {"calc": calc}


def load(path: Path) -> Tools:
    """The public functions that a file defines. One that it only imports, such as os.system, is not on offer."""
    module = users_file.run(path, "tools", "a function for each tool")
    tools: Tools = {}
    for name, function in inspect.getmembers(module, inspect.isroutine):
        if inspect.getmodule(function) is module and not name.startswith("_"):
            tools[name] = function
    if not tools:
        raise UserError(f"{path} defines no function whose name has no leading _: write one for each tool")
    return tools


# ---- 2. The loop


def run(line: str, tools: Tools) -> str:
    """A call's result, as text. Whatever goes wrong is a result too, so that the model can try again."""
    try:
        call = json.loads(line)
        function = tools[call["name"]]
        result = written(function(**call["arguments"]))  # a list or a dict becomes JSON, as it does in a file of chats
    except (Exception, SystemExit) as error:
        return f"error: {error!r:.200}"
    if len(result) > LONGEST_RESULT:
        return "error: the result is too long"
    return result


def respond(chat: Chat, write: Callable[[Chat], str], tools: Tools, tell: Callable[[str], object] = show) -> Chat:
    """The turns that follow the user's. The model writes, and is given results, until it writes no more calls."""
    turns: Chat = []
    count = 0
    while True:
        reply = write(chat + turns)
        turns.append(turn("assistant", reply))
        calls = re.findall(r'(?m)^\{"name".*', reply)  # each has a line of its own
        if not calls:
            return turns
        count += len(calls)
        if count > MOST_CALLS:
            note(f"[stopped: one question may take {MOST_CALLS} calls]")
            return turns
        for line in calls:
            result = run(line, tools)
            tell(f"tool> {result}")
            turns.append(turn("tool", result))  # Tokenizer.render keeps it text, even if it spells a special token


def converse(args: Settings) -> None:
    """`sample.converse`, with `respond` in place of a single reply."""
    tools = load(Path(args.tools)) if args.tools else CALCULATOR
    model, tok, _ = checkpoint.load(args.ckpt, args.data)
    model = for_sampling(model, args.device, args.dtype)
    note(f"the model may call: {', '.join(tools)}")

    def write(chat: Chat) -> str:
        prompt = sample.chat_prompt(tok, chat, model.config.context)
        return terminal.print_as_it_comes(sample.stream(model, tok, prompt, args))

    chat = [turn("system", args.system)] if args.system else []
    messages = [args.prompt] if args.prompt else terminal.messages(chat)
    for message in messages:
        with terminal.forgiving():  # after Ctrl-C, no further call is run
            asked = [turn("user", message)]
            chat += asked + respond(chat + asked, write, tools)


# ---- 3. Teaching a model to call the calculator


QUESTIONS = ["What is {}?", "What is {}?", "what is {}", "{}"]
SIGNS = [" * ", " * ", " * ", "*", " - ", "-", " / ", "/"]  # it has learned to add by itself
DIGITS = [1, 2, 2, 3, 3, 4, 4, 5]  # the most in a number
RECIPE = "--replay=0 --val-frac=0.01 --context=160 --batch=7 --lr=0.006 --lr-embed=0.001"  # higher rates make it forget


def exchange(rng: random.Random) -> Chat:
    """A question, its call, the result and the reply. The numbers are always new, so only copying them can work."""
    a, b = (rng.randrange(1, 10**digits) for digits in rng.choices(DIGITS, k=2))
    sign = rng.choice(SIGNS)
    if "/" in sign:
        a = b * (a // b + 1)  # so that it comes out even
    if (a, b) in demo.HELD_OUT_PRODUCTS:
        return exchange(rng)
    text = f"{a}{sign}{b}"
    question = rng.choice(QUESTIONS).format(text)
    call = json.dumps({"name": "calc", "arguments": {"text": text}})
    result = run(call, CALCULATOR)
    asking = [turn("user", question), turn("assistant", call)]
    return [*asking, turn("tool", result), turn("assistant", f"It is {result}.")]


def teach(args: Settings) -> None:
    """Write the chats, and run sft.py on them. Its replay keeps what a model knows.

    But a small model of the default chats learns faster, and forgets less, if it just trains on those again as well.
    """
    rng = random.Random(0)
    lessons = [exchange(rng) for _ in range(4000)]
    flags = [f"{flag(name)}={getattr(args, name)}" for name in args.given | TEACHING]
    start = checkpoint.open_start(args.base, args.data)
    its_settings = start.content.get("args", {})
    if its_settings.get("chats", []) is None and not start.imported:  # sft.py made it, with no --chats
        default = Path(args.data, "chats.jsonl")
        if not default.exists():
            demo.write_chats(default)
        known = chats.read(default)
        for chat in known[::12]:  # a call may come before or after any other exchange, or after another call
            other, first, second = chat[:2], exchange(rng), exchange(rng)
            lessons += [other + first, second + other, first + second]
        lessons += known
        flags += RECIPE.split()
    path = Path(args.data, f"calculator_{files.digest_of(lessons, digits=8)}.jsonl")
    demo.save(lessons, path)
    sft.main([*flags, f"--chats={path}"])
    note(f"or, to have its calls run:\n  {command('extras.tools', '--ckpt', Path(args.out, FINAL))}")


def main(argv: Sequence[str] | None = None) -> None:
    args = Settings.parse(__doc__, argv)
    if not args.given & TEACHING:
        converse(args)
    elif args.given & {"ckpt", "tools", "prompt"}:
        raise UserError("--base, --steps and --out teach the calculator, and --ckpt, --tools and --prompt chat: choose")
    else:
        teach(args)


if __name__ == "__main__":
    run_script(main)
