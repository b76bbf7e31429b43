"""A report card: what the default chats have taught a model.

    python -m extras.report runs/chat/ckpt_final.pt
    python -m extras.report runs/tool/ckpt_final.pt --calculator     # for a model from extras/tools.py

A low loss on the training chats may only mean that the model knows them by heart. Generalisation is doing well on cases
that it has never seen. So every lesson but the first is marked on held-out cases: sums, names and questions that are in
none of the chats. Decoding is greedy, so a model always gets the same marks.

The word problems are taught badly on purpose. Most of their replies in the chats are a bare number, so the model learns
to guess, although it can work the same sums out. Preferences or rewards can teach it to show its working.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import sample
from extras import tools
from model import GPT
from support import checkpoint, demo, flags
from support.console import note, run_script, show
from support.flags import MachineSettings, add_flags
from support.machine import for_sampling
from support.replies import turn
from tokenizer import Chat, Tokenizer

_PROBLEMS = 200  # sums, and as many word problems
# Between giving a name and asking for it, the user says nothing, or something short, or something longer.
_ASIDES = [[], ["Who are you?"], ["What does shutil.rmtree do?"], ["What is 12 + 34?"], ["Thanks", "Is it raining?"]]


class _Case(NamedTuple):
    messages: list[str]  # what the user says, turn by turn
    pattern: str  # a regular expression, which is found in the last reply if that is right


def _lessons() -> dict[str, list[_Case]]:
    """Each line of the report card, and its cases."""
    functions = demo.taught_functions()
    recalled = [_Case([f"What does {name} do?"], f"^{re.escape(functions[name])}$") for name in functions]
    names = []
    for name, aside in zip(demo.HELD_OUT_NAMES, itertools.cycle(_ASIDES)):
        names.append(_Case([f"My name is {name}.", *aside, "What is my name?"], rf"\b{name}\b"))
    off_topic = [_Case([question], re.escape(demo.DONT_KNOW)) for question in demo.OFF_TOPIC]
    return {
        "Memorising: taught docstrings": recalled,
        "An algorithm: new sums": _held_out(demo.sums),
        "Using the context: new names": names,
        "Knowing its limits: off-topic questions": off_topic,
        "Taught badly: new word problems": _held_out(demo.word_problems),
    }


def _held_out(make_problems: Callable[..., list[demo.Problem]]) -> list[_Case]:
    """A reply is right if its last number is, whatever the working."""
    problems = make_problems(_PROBLEMS, held_out=True)
    return [_Case([problem.question], rf"(?<!\d){problem.answer}\D*$") for problem in problems]


def replies(model: GPT, tok: Tokenizer, chats: list[Chat], max_tokens: int = 64) -> list[str]:
    """The greedy reply to each chat."""
    prompts = [sample.chat_prompt(tok, chat, model.config.context) for chat in chats]
    greedy = sample.Sampling(max_tokens, temperature=0)
    return [tok.text(ids) for ids in sample.continue_all(model, tok, prompts, greedy)]


def _converse(cases: list[_Case], reply_to: Callable[[list[Chat]], list[str]]) -> list[Chat]:
    """Hold all the conversations side by side. As in a real one, the model reads its own earlier replies."""
    chats: list[Chat] = [[] for _ in cases]
    turns = max(len(case.messages) for case in cases)
    for number in range(turns):
        going_on = []
        for case, chat in zip(cases, chats, strict=True):
            if number < len(case.messages):
                chat.append(turn("user", case.messages[number]))
                going_on.append(chat)
        for chat, reply in zip(going_on, reply_to(going_on), strict=True):
            chat.append(turn("assistant", reply))
    return chats


def _print_card(reply_to: Callable[[list[Chat]], list[str]], lessons: dict[str, list[_Case]]) -> list[float]:
    """Print each lesson's mark, and return them. The example is a right one if most are right, and else a wrong one."""
    marks = []
    for title, cases in lessons.items():
        chats = _converse(cases, reply_to)
        right = []
        for case, chat in zip(cases, chats, strict=True):
            right.append(bool(re.search(case.pattern, chat[-1]["content"])))
        mark = sum(right) / len(right)
        marks.append(mark)
        *earlier, last = chats[right.index(mark > 0.5)]
        show(f"{title:42}{mark:5.0%}  ({sum(right)} of {len(right)})")
        show(f"    you> {' ... '.join(asked['content'] for asked in earlier[::2])}")
        show(f"    bot> {' '.join(last['content'].split())}{'' if mark > 0.5 else '  (wrong)'}")
    return marks


def _print_products(write: Callable[[Chat], str]) -> None:
    def last_reply(chat: Chat) -> str:
        turns = tools.respond(chat, write, tools.CALCULATOR, tell=lambda _: None)
        return turns[-1]["content"]

    cases = [_Case([f"What is {a} * {b}?"], rf"(?<!\d){a * b}\D*$") for a, b in demo.HELD_OUT_PRODUCTS]
    _print_card(lambda chats: list(map(last_reply, chats)), {"Using a tool: new products": cases})


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("ckpt", metavar="CKPT")
    parser.add_argument("--calculator", action="store_true", help="also ask for products, and run the model's calls")
    add_flags(parser, MachineSettings)
    args = parser.parse_args(argv)
    model, tok, _ = checkpoint.load(args.ckpt, args.data)
    for_sampling(model, args.device, args.dtype)
    marks = _print_card(lambda chats: replies(model, tok, chats), _lessons())
    if sum(mark < 0.05 for mark in marks) >= 3:
        note(
            "this model does not seem to have been taught these lessons. sft.py teaches them if it is given no "
            f"--chats, and finds no other chats in {Path(args.data, 'chats.jsonl')}: move that file away first"
        )
    if args.calculator:
        _print_products(lambda chat: replies(model, tok, [chat])[0])


if __name__ == "__main__":
    run_script(main)
