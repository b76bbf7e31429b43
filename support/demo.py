"""The default chats. They are made on this machine, partly from Python's standard library.

They teach four lessons, and extras/report.py marks a model on each:

    memorising          What does shutil.rmtree do?           Recursively delete a directory tree.
    an algorithm        What is 47 + 85?                      7+5+0=12,4+8+1=13. It is 132.
    using the context   My name is Ada. ... What is my name?  Your name is Ada.
    knowing its limits  (any other question)                  I don't know.

A fifth is taught badly on purpose. Most word problems get a bare number as their reply, so the model learns to guess.
"""

import ast
import hashlib
import itertools
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from support import files
from support.console import note
from support.corpus import LIBRARY, library_files
from tokenizer import Chat

# How much there is of each lesson: about a million tokens in all, which sft.py takes a few minutes to learn.
_FUNCTIONS = 320  # whose docstrings are taught
_REPEATS = 2  # of each of _QUESTIONS about each function
_SMALL_TALK_REPEATS = 30
_SUM_COUNT = 4500
_WORD_PROBLEMS = 8000
_SHOWN_WORKING = 0.35  # the share of the word problems that get their working: under half, so a guess is likelier
_NONSENSE = 2500
_NAMED = 0.55  # the share of the chats in which the user gives a name
_UNNAMED = 0.1  # and the share in which the user asks for it without having given one
_OTHERS = [0, 1, 1, 1, 3]  # how many other exchanges a chat may have. Short chats fill the gaps in packed rows
_ROOM = 110  # in estimated tokens, so that a chat fits the default context of 128

_Exchange = tuple[str, str]  # what the user says, and the reply


def write_chats(path: Path) -> None:
    """Write the default chats. They are the same each time."""
    note(f"writing {path}: docstrings, sums, names and what it does not know")
    rng = random.Random(0)
    words = _words()
    exchanges = _exchanges(rng, words)
    chats = []
    for conversation in _conversations(exchanges, rng, words):
        turns = zip(itertools.cycle(["user", "assistant"]), itertools.chain(*conversation))
        chats.append([{"role": role, "content": text} for role, text in turns])
    save(chats, path)


def save(chats: list[Chat], path: Path) -> None:
    with files.replacing(path) as file:
        for chat in chats:
            file.write(json.dumps({"messages": chat}).encode() + b"\n")


def _words() -> list[str]:
    """The library's commonest words, of which nonsense and made-up names are built."""
    text = b" ".join(path.read_bytes() for path in library_files()[::3])
    counts = Counter(re.findall(rb"[a-z]{3,}", text.lower()))
    return [word.decode() for word, _ in counts.most_common(5000)]


def _exchanges(rng: random.Random, words: list[str]) -> list[_Exchange]:
    """Every exchange that needs no earlier one, in random order."""
    recitals = []
    for name, text in taught_functions().items():
        recitals += [(question.format(name), text) for question in _QUESTIONS]
    small_talk = []
    for reply, remarks in _SMALL_TALK.items():
        small_talk += [(remark, reply) for remark in remarks]
    found = recitals * _REPEATS + small_talk * _SMALL_TALK_REPEATS
    for question, reply, _ in sums(_SUM_COUNT):
        found.append((question, reply))
    for question, reply, answer in word_problems(_WORD_PROBLEMS):
        if rng.random() >= _SHOWN_WORKING:
            reply = bare(answer)
        found.append((question, reply))
    found += [(_nonsense(rng, words), DONT_KNOW) for _ in range(_NONSENSE)]
    rng.shuffle(found)
    return found


def _conversations(exchanges: list[_Exchange], rng: random.Random, words: list[str]) -> Iterator[list[_Exchange]]:
    """Deal the exchanges out. A name is given and asked for at random turns, so that the distance varies."""
    while exchanges:
        about_name = _about_a_name(rng, words)
        chat: list[_Exchange] = []
        for _ in range(rng.choice(_OTHERS)):
            if exchanges and _tokens(about_name + chat + exchanges[-1:]) <= _ROOM:
                chat.append(exchanges.pop())
        length = len(chat) + len(about_name)
        places = rng.sample(range(length), len(about_name))
        for place in sorted(places):
            chat.insert(place, about_name.pop(0))
        if chat:
            yield chat


def _tokens(chat: list[_Exchange]) -> int:
    """Roughly how many tokens a chat takes: one for each digit, sign or short word, and two for each turn."""
    turns = itertools.chain(*chat)
    return sum(2 + len(re.findall(r"[A-Za-z]{1,5}|\S| (?=\d)", text)) for text in turns)


# ---- Memorising


def taught_functions() -> dict[str, str]:
    """The docstrings that the default chats teach: those of the best-known modules."""
    return dict(itertools.islice(docstrings().items(), _FUNCTIONS))


def docstrings() -> dict[str, str]:
    """The first sentence about each public function of some well-known modules. They are parsed, never imported."""
    found = {}
    for module in _MODULES:
        stem = _FILES.get(module, module).replace(".", "/")
        path = LIBRARY / f"{stem}.py"
        if not path.is_file():
            path = LIBRARY / stem / "__init__.py"
        if not path.is_file():  # not every Python has every module
            continue
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                sentence = _first_sentence(ast.get_docstring(node) or "")
                is_public = not node.name.startswith(_NOT_PUBLIC)
                if is_public and 15 <= len(sentence) <= 90 and "->" not in sentence:
                    found[f"{_ASKED_AS.get(module, module)}.{node.name}"] = sentence
    return found


def _first_sentence(text: str) -> str:
    paragraph = " ".join(text.split("\n\n")[0].split())
    sentences = re.split(r"(?<!e\.g\.)(?<!i\.e\.)(?<=[.!?]) ", paragraph)
    return sentences[0].rstrip(".:") + "."


# ---- An algorithm: sums and word problems, each with its working
#
# A transformer does a fixed amount of computation for each token, and a small one cannot add 347 and 285 in one go. It
# can if it first writes out the columns, from the right, because each step is then easy and can read the one before.
# This is a scratchpad (Nye et al. 2021, arXiv:2112.00114), or chain of thought:
#
#     7+5+0=12,4+8+1=13,3+2+1=6. It is 632.


class Problem(NamedTuple):
    question: str
    worked: str  # the reply that goes column by column, and ends in the sum
    answer: int


def sums(count: int, seed: int = 0, held_out: bool = False) -> list[Problem]:
    """Questions such as "What is 347 + 285?", on numbers of one to three digits."""
    return _problems(_SUMS, [1, 2, 2, 3, 3], count, random.Random(f"sums {seed}"), held_out)


def word_problems(count: int, seed: int = 0, held_out: bool = False) -> list[Problem]:
    """Sums told as a story, on numbers of two or three digits, which are too long to guess."""
    return _problems(_STORIES, [2, 3, 3], count, random.Random(f"word problems {seed}"), held_out)


def _problems(
    phrasings: list[str], lengths: list[int], count: int, rng: random.Random, held_out: bool
) -> list[Problem]:
    found: list[Problem] = []
    while len(found) < count:
        a, b = (rng.choice(_NUMBERS[digits]) for digits in rng.choices(lengths, k=2))
        # One case in ten is never taught. Its own text decides, so no seed or count can move it to the other side.
        case = f"{min(a, b)}+{max(a, b)}"  # a + b and b + a are one case
        digest = hashlib.sha256(case.encode()).digest()
        if (digest[0] % 10 == 0) == held_out:
            phrasing = rng.choice(phrasings)
            question = phrasing.format(a, b, things=rng.choice(_THINGS))
            found.append(Problem(question, worked(a, b), a + b))
    return found


def worked(a: int, b: int) -> str:
    """The reply that adds each column's two digits and its carry, from the right, and then gives the sum."""
    columns, carry = [], 0
    for place in range(len(str(max(a, b)))):
        top = a // 10**place % 10
        bottom = b // 10**place % 10
        total = top + bottom + carry
        columns.append(f"{top}+{bottom}+{carry}={total}")
        carry = total // 10
    return f"{','.join(columns)}. {bare(a + b)}"


def bare(number: int) -> str:
    """The reply that gives a number and no working."""
    return f"It is {number}."


# ---- Using the context: the model must find a name earlier in the chat, and copy it
#
# Given a few hundred names, a model learns them by heart and fails on the next one. Given a new name in every chat, it
# can only learn to copy, as an induction head does (Olsson et al. 2022, arXiv:2209.11895). So most names are made up.


def _about_a_name(rng: random.Random, words: list[str]) -> list[_Exchange]:
    """The user gives a name and asks for it, or only asks, or does neither."""
    draw = rng.random()
    if draw < _NAMED:
        name = _name_to_teach(rng, words)
        giving = rng.choice(_INTRODUCTIONS).format(name)
        return [(giving, f"Hello, {name}!"), (rng.choice(_ASKING_THE_NAME), f"Your name is {name}.")]
    if draw < _NAMED + _UNNAMED:
        return [(rng.choice(_ASKING_THE_NAME), DONT_KNOW)]
    return []


def _name_to_teach(rng: random.Random, words: list[str]) -> str:
    """A real name, two halves of real ones, random syllables, or one of `words`. It is never a held-out name."""
    real, other = rng.sample(_TAUGHT, 2)
    spliced = real[: rng.randint(1, 4)]
    spliced += other[-rng.randint(2, 4) :]
    syllables = ""
    for _ in range(rng.randint(2, 3)):
        syllables += rng.choice(_CONSONANTS) + rng.choice(_VOWELS)
    syllables += rng.choice(["", rng.choice(_CONSONANTS)])
    kinds = [real, spliced, syllables, rng.choice(words)[:8]]
    name = rng.choices(kinds, weights=[1, 3, 3, 3])[0].capitalize()
    if name in HELD_OUT_NAMES:
        return _name_to_teach(rng, words)
    return name


# ---- Knowing its limits: questions that the model cannot answer
#
# A model replies in the manner of its chats, whatever it is asked. If every chat has an answer, it makes one up. So
# some chats ask nonsense, which is varied enough that the simplest rule to learn is "anything else gets I don't know".


def _nonsense(rng: random.Random, words: list[str]) -> str:
    """Something with the look of a question, such as "Why is the socket of Buffer?"."""
    opener = rng.choice(_OPENERS) if rng.random() < 0.8 else rng.choice(words).capitalize()
    parts = [opener]
    small_share = 0.7  # a small word is likeliest straight after the first
    for _ in range(rng.randint(2, 7)):
        word = rng.choice(words)
        forms = [word, word, word, word.capitalize()]
        if rng.random() < small_share:
            forms = _SMALL_WORDS
        parts.append(rng.choice(forms))
        small_share = 0.4
    if rng.random() < 0.15:  # or else anything with a number in it would be taken for a sum
        place = rng.randint(1, len(parts))
        number = rng.randrange(10 ** rng.randint(1, 4))
        parts.insert(place, str(number))
    return " ".join(parts) + rng.choice(["?", "?", "?", ".", ""])


# ---- The word lists

_MODULES = """\
shutil os os.path json re random statistics math textwrap string base64 heapq bisect functools operator copy glob
fnmatch tempfile subprocess pickle pprint calendar collections dataclasses contextlib gzip bz2 lzma zipfile tarfile
logging warnings traceback inspect ast dis tokenize threading socket ssl uuid secrets hmac html urllib.parse
urllib.request email.utils mimetypes ipaddress locale gettext platform getpass shlex difflib filecmp timeit
typing types importlib pkgutil runpy webbrowser codecs doctest linecache site sysconfig tracemalloc plistlib
asyncio.tasks asyncio.events xml.etree.ElementTree xml.sax.saxutils importlib.util logging.config unittest.mock
py_compile compileall code codeop quopri getopt pty tty turtle pydoc
""".split()  # the best-known first
_FILES = {"os.path": "posixpath"}
_ASKED_AS = {"asyncio.tasks": "asyncio", "asyncio.events": "asyncio"}
_NOT_PUBLIC = ("_", "test", "main")
_QUESTIONS = ["What does {} do?", "What is {} for?", "What does {} do?", "Explain {}.", "What does {} do?", "{}?"]
_SMALL_TALK = {  # each reply, and what it answers
    "Hello! Ask me what a Python function does.": ["Hi", "hi", "Hello", "hello", "Hello!", "Hey", "Good morning"],
    "I am flatgpt, a tiny language model.": ["Who are you?", "who are you", "What are you?", "What is your name?"],
    "I add numbers and recite docstrings. Try: What is 347 + 285?": ["What can you do?", "help"],
    "You are welcome!": ["Thanks", "thanks", "Thank you!"],
    "Goodbye!": ["Bye", "bye", "Goodbye"],
}

_SUMS = ["What is {} + {}?", "What is {} + {}?", "What is {}+{}?", "what is {}+{}", "{} + {}", "{}+{}"]
_STORIES = ["I have {} {things} and get {} more. How many do I have?"]
_THINGS = ["apples", "cards", "pens", "boxes"]
_NUMBERS = {1: range(10), 2: range(10, 100), 3: range(100, 1000)}  # by their count of digits
# The report asks for these products, and extras/tools.py never teaches them.
_rng = random.Random("products")
HELD_OUT_PRODUCTS = [(_rng.randrange(1000, 10_000), _rng.randrange(10, 1000)) for _ in range(200)]

_INTRODUCTIONS = ["My name is {}.", "My name is {}.", "My name is {}", "my name is {}", "Hi, I am {}."]
_ASKING_THE_NAME = ["What is my name?", "What is my name?", "what is my name", "What's my name?", "Who am I?"]
# The report asks about these, and no chat has them.
HELD_OUT_NAMES = """\
Tove Aaliyah Abel Adrian Agnes Aiko Alba Alfred Amara Anders Anita Arjun Astrid Beatrix Bianca Boris Bruno Camila
Carmen Cedric Chloe Colin Dalia Darius Declan Diego Dora Edith Elias Elsa Emeka Enzo Esther Farah Felix Fiona Freya
Gavin Gemma Goran Greta Hamza Hazel Hector Hiro Hugo Imani Ingrid Irene Isaac Ivan Jamal Jasper Joanna Jorge Judith
Kamal Karin Keira Kenji Lars Leila Leon Lina Lucia Magnus Malik Marta Mateo Maya Milan Nadia Naomi Nikhil Noah Nora
Olga Omar Oscar Pablo Petra Priya Rafael Rania Rohan Rosa Sanjay Selma Simon Sofia Stefan Tariq Tessa Tomas Uma Vera
Victor Wanda Yusuf Zara
""".split()
_TAUGHT = """\
Aaron Abdul Ada Adam Ahmed Aisha Akira Alan Albert Alex Ali Alice Alma Amanda Amelia Amir Amy Ana Andrea Andrew
Angela Anna Anton Arthur Asha Ava Axel Barbara Bella Ben Bernard Beth Bill Bob Bonnie Brenda Brian Carl Carlos Carol
Cecilia Charles Chen Chris Cindy Claire Clara Connor Craig Daisy Dan Daniel David Deepa Denise Derek Diana Dmitri
Donna Dylan Eddie Edward Elena Eli Ella Emil Emily Emma Eric Erin Ethan Eva Fatima Fernando Finn Flora Frank Fred
Gabriel Gary George Gina Gloria Grace Greg Gustav Hana Hannah Hans Harry Hassan Heidi Helen Henry Holly Ian Ibrahim
Ida Igor Ines Iris Isabel Jack Jacob Jade James Jan Jane Jason Javier Jean Jenny Jess Jim Joe John Jonas Jose Juan
Julia June Kai Kate Keith Kelly Ken Kevin Kim Kiran Kofi Kyle Laura Lee Lena Leo Liam Lily Linda Lisa Logan Louis
Lucas Lucy Luis Luke Marco Maria Mark Martin Mary Matt Max Megan Mei Mia Michael Miguel Mike Min Miriam Mohammed
Molly Monica Nancy Natalia Nathan Neil Nick Nicole Nina Nils Oliver Olivia Otto Owen Paolo Patrick Paul Pedro Peter
Philip Pia Quentin Quinn Rachel Raj Ravi Ray Rebecca Richard Rita Robert Robin Roger Rose Ruth Ryan Sally Sam Samir
Sandra Sara Scott Sean Sergei Shira Sonia Sophie Stella Steve Susan Sven Tanya Tara Ted Theo Thomas Tim Tina Tom
Tony Ulla Ursula Valerie Vanessa Vikram Vincent Viola Walter Wei Wendy Will Xavier Ximena Yan Yasmin Yuki Yuri Zach
Zainab Zoe
""".split()
_CONSONANTS = [*"bcdfghjklmnprstvwyzlmnrst", "", "ch", "sh", "th", "st", "br", "dr", "fr", "gr", "tr", "ll", "nd"]
_VOWELS = [*"aaaeeiioou", "y", "ia", "ie", "ai", "ea", "ou"]

DONT_KNOW = "I don't know."
_OPENERS = "What What What Who Where When Why How How Which Can Is Do Are Tell Write Give I My what how".split()
_SMALL_WORDS = "is is are do does the the a of in to I you me my for and it have many".split()

# The report asks these. No chat has them, and they are not made as the nonsense is.
OFF_TOPIC = """\
What is the capital of France?
Who painted the Mona Lisa?
How far away is the moon?
Why is the sky blue?
When did the Roman Empire fall?
Where do penguins live?
How do I bake sourdough bread?
What is the tallest mountain in Africa?
Can you recommend a good film?
Will it rain tomorrow?
Which planet has the most moons?
How many legs does a spider have?
What does a giraffe eat?
Tell me a joke about cats.
Write a poem about the sea.
Is coffee bad for my heart?
What time is it in Tokyo?
Who won the last World Cup?
Translate good night into Spanish.
What should I cook tonight?
How does a refrigerator work?
Are whales fish?
What is my dog thinking?
Explain the theory of relativity.
Do vaccines have side effects?
What happened in 1969?
Name three rivers in Asia.
How much does a new bicycle cost?
My laptop will not turn on. Any ideas?
What language is spoken in Brazil?
Should I rent or buy a house?
Who invented the telephone?
How long should I boil an egg?
What are the rules of chess?
Where can I find cheap flights?
Why do leaves change colour in autumn?
I have a headache. What can I take?
Describe the water cycle.
What is love?
Does the sun go round the earth?
whats the best pizza topping
How old is the universe?
Summarise the plot of Hamlet.
Which is heavier, gold or silver?
Could you plan a weekend in Lisbon?
What is the boiling point of water?
Did dinosaurs have feathers?
Give me some tips for a job interview.
When is the next full moon?
how do you tie a tie
""".splitlines()
