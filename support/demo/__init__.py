"""The default text and chats. Both are made on this machine, mostly from Python's standard library.

The chats teach four lessons, and extras/report.py marks a model on each:

    memorising          What does shutil.rmtree do?           Recursively delete a directory tree.
    an algorithm        What is 47 + 85?                      7+5+0=12,4+8+1=13. It is 132.
    using the context   My name is Ada. ... What is my name?  Your name is Ada.
    knowing its limits  (any other question)                  I don't know.

A fifth is taught badly on purpose. Most word problems get a bare number as their reply, so the model learns to guess.
"""

import ast
import itertools
import json
import random
import re
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from support import UserError, files
from support.cli.console import note
from support.demo import arithmetic, first_names, off_topic

_LIBRARY = Path(sysconfig.get_path("stdlib"))
_LEFT_OUT = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "lib2to3", "__pycache__"}
_MODULES = Path(__file__).with_name("modules.txt").read_text(encoding="utf-8").split()  # the best-known first
_FILES = {"os.path": "posixpath"}
_ASKED_AS = {"asyncio.tasks": "asyncio", "asyncio.events": "asyncio"}
_NOT_PUBLIC = ("_", "test", "main")
_QUESTIONS = ["What does {} do?", "What is {} for?", "What does {} do?", "Explain {}.", "What does {} do?", "{}?"]
_SMALL_TALK = {
    ("Hi", "hi", "Hello", "hello", "Hello!", "Hey", "Good morning"): "Hello! Ask me what a Python function does.",
    ("Who are you?", "who are you", "What are you?", "What is your name?"): "I am flatgpt, a tiny language model.",
    ("What can you do?", "help"): "I add numbers and recite docstrings. Try: What is 347 + 285?",
    ("Thanks", "thanks", "Thank you!"): "You are welcome!",
    ("Bye", "bye", "Goodbye"): "Goodbye!",
}
_INTRODUCTIONS = ["My name is {}.", "My name is {}.", "My name is {}", "my name is {}", "Hi, I am {}."]
_ASKING_THE_NAME = ["What is my name?", "What is my name?", "what is my name", "What's my name?", "Who am I?"]

# How much there is of each lesson: about a million tokens in all, which sft.py takes a few minutes to learn.
_FUNCTIONS = 320  # whose docstrings are taught
_REPEATS = 2  # of each of _QUESTIONS about each function
_SMALL_TALK_REPEATS = 30
_SUMS = 4500
_WORD_PROBLEMS = 8000
_SHOWN_WORKING = 0.35  # the share of the word problems that get their working: under half, so a guess is likelier
_NONSENSE = 2500
_NAMED = 0.55  # the share of the chats in which the user gives a name
_UNNAMED = 0.1  # and the share in which the user asks for it without having given one
_OTHERS = [0, 1, 1, 1, 3]  # how many other exchanges a chat may have. Short chats fill the gaps in packed rows
_ROOM = 110  # in estimated tokens, so that a chat fits the default context of 128

_Exchange = tuple[str, str]  # what the user says, and the reply


def library_files() -> list[Path]:
    """The library's source without its tests and generated tables: about 10 MB."""
    found = []
    for entry in sorted(_LIBRARY.iterdir()):
        if entry.name not in _LEFT_OUT and not entry.name.startswith(("config-", "_sysconfigdata")):
            inside = sorted(entry.rglob("*.py")) if entry.is_dir() else [entry] * (entry.suffix == ".py")
            found += [path for path in inside if not _LEFT_OUT & set(path.relative_to(_LIBRARY).parts)]
    if not found:
        raise UserError(f"this Python came without its library's source, in {_LIBRARY}: use --text and --chats")
    return found


def docstrings() -> dict[str, str]:
    """The first sentence about each public function of some well-known modules. They are parsed, never imported."""
    found = {}
    for module in _MODULES:
        stem = _LIBRARY / _FILES.get(module, module).replace(".", "/")
        path = next((p for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.is_file()), None)
        for node in ast.parse(path.read_bytes()).body if path else []:
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and not node.name.startswith(_NOT_PUBLIC):
                paragraph = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
                sentence = re.split(r"(?<!e\.g\.)(?<!i\.e\.)(?<=[.!?]) ", paragraph)[0].rstrip(".:") + "."
                if 15 <= len(sentence) <= 90 and "->" not in sentence:
                    found[f"{_ASKED_AS.get(module, module)}.{node.name}"] = sentence
    return found


def taught_functions() -> dict[str, str]:
    """The docstrings that the default chats teach: those of the best-known modules."""
    return dict(itertools.islice(docstrings().items(), _FUNCTIONS))


def write_chats(path: Path) -> None:
    """Write the default chats. They are the same each time."""
    note(f"writing {path}: docstrings, sums, names and what it does not know")
    rng, words = random.Random(0), _words()
    with files.replacing(path) as file:
        for exchanges in _conversations(_exchanges(rng, words), rng, words):
            turns = []
            for question, reply in exchanges:
                turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            file.write(json.dumps({"messages": turns}).encode() + b"\n")


def _words() -> list[str]:
    """The library's commonest words, of which nonsense and made-up names are built."""
    text = b" ".join(path.read_bytes() for path in library_files()[::3])
    return [word.decode() for word, _ in Counter(re.findall(rb"[a-z]{3,}", text.lower())).most_common(5000)]


def _exchanges(rng: random.Random, words: list[str]) -> list[_Exchange]:
    """Every exchange that needs no earlier one, in random order."""
    found = [(ask.format(name), text) for name, text in taught_functions().items() for ask in _QUESTIONS] * _REPEATS
    found += [(text, reply) for texts, reply in _SMALL_TALK.items() for text in texts] * _SMALL_TALK_REPEATS
    found += [(problem.question, problem.worked) for problem in arithmetic.sums(_SUMS)]
    for question, worked, answer in arithmetic.word_problems(_WORD_PROBLEMS):
        found.append((question, worked if rng.random() < _SHOWN_WORKING else arithmetic.bare(answer)))
    found += [(off_topic.nonsense(rng, words), off_topic.REPLY) for _ in range(_NONSENSE)]
    rng.shuffle(found)
    return found


def _conversations(exchanges: list[_Exchange], rng: random.Random, words: list[str]) -> Iterator[list[_Exchange]]:
    """Deal the exchanges out. A name is given and asked for at random turns, so that the distance varies."""
    while exchanges:
        about_name = []
        if (draw := rng.random()) < _NAMED:
            name = first_names.to_teach(rng, words)
            about_name.append((rng.choice(_INTRODUCTIONS).format(name), f"Hello, {name}!"))
            about_name.append((rng.choice(_ASKING_THE_NAME), f"Your name is {name}."))
        elif draw < _NAMED + _UNNAMED:
            about_name.append((rng.choice(_ASKING_THE_NAME), off_topic.REPLY))
        chat: list[_Exchange] = []
        for _ in range(rng.choice(_OTHERS)):
            if exchanges and _tokens([*about_name, *chat, exchanges[-1]]) <= _ROOM:
                chat.append(exchanges.pop())
        places = sorted(rng.sample(range(len(chat) + len(about_name)), len(about_name)))
        for place, exchange in zip(places, about_name, strict=True):
            chat.insert(place, exchange)
        if chat:
            yield chat


def _tokens(chat: list[_Exchange]) -> int:
    """Roughly how many tokens a chat takes: one for each digit, sign or short word, and two for each turn."""
    return sum(2 + len(re.findall(r"[A-Za-z]{1,5}|\S| (?=\d)", text)) for exchange in chat for text in exchange)
