"""How a dataclass of settings becomes a script's flags, and the settings that decide nothing about learning."""

import argparse
import dataclasses
import inspect
import io
import itertools
import linecache
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NoReturn, TypeVar, get_args, get_origin

from support import UserError

AUTO: Any = None  # the stage derives this setting, unless it is given
PATHS = ("text", "val_text", "tokenizer", "init", "base", "chats", "val_chats", "pairs", "reward")  # or URLs
TOKENIZERS = ("bpe", "unigram", "char")  # what --tokenizer may name in place of a path

# ---- The values that a flag may have. Each function turns a flag's text into one, or refuses it.


def number(kind: type, allowed: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
            if math.isfinite(value) and allowed(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")

    return parse


def between(low: float, high: float, kind: type = float) -> Callable[[str], Any]:
    return number(kind, lambda x: low <= x <= high, f"from {low:,g} to {high:,.0f}")


count = number(int, lambda n: 1 <= n < 2**40, "a whole number from 1 up")
whole = number(int, lambda n: 0 <= n < 2**63, "a whole number from 0 up")
positive = number(float, lambda x: 0 < x < 1e31, "a number above 0, and at most 1e30")
amount = number(float, lambda x: x >= 0, "a number from 0 up")
fraction = number(float, lambda x: 0 <= x < 1, "at least 0 and below 1")
share = number(float, lambda x: 0 < x <= 1, "above 0 and at most 1")


def encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is not an encoding: try cp1252, cp949 or shift_jis") from None
    return name


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://", "hf://"))


def absolute(name: str) -> str:
    """A name that still means the same from another working directory."""
    return name if is_url(name) else os.path.abspath(os.path.expanduser(name))


def tokenizer_name(name: str) -> str:
    """A name such as owner/model, which is no path here, is one on Hugging Face's hub."""
    if name in TOKENIZERS:
        return name
    is_on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.model)(?<!\.json)", name) and not os.path.exists(name)
    return f"hf://{name}" if is_on_hub else absolute(name)


def mesh(text: str) -> list[int]:
    if text.count(",") != 1:
        raise argparse.ArgumentTypeError(f"must be two numbers, as in 4,2, not {text}")
    return [count(part) for part in text.split(",")]


# A setting's type may carry one of those functions. Plain int, float, str, bool and Literal work too.
Count = Annotated[int, count]
Whole = Annotated[int, whole]
Vocab = Annotated[int, between(1, 2**20, int)]
Positive = Annotated[float, positive]
Amount = Annotated[float, amount]
Fraction = Annotated[float, fraction]
Probability = Annotated[float, share]
Share = Annotated[float, between(0, 1)]
Ratio = Annotated[float, between(0, 16)]
Temperature = Annotated[float, between(0, 1e6)]
Factor = Annotated[float, between(1e-6, 1e6)]
File = Annotated[str, absolute]
Encoding = Annotated[str, encoding]
TokenizerName = Annotated[str, tokenizer_name]
Paths = Annotated[list[str], absolute]  # a list of texts is typed as several words
Columns = Annotated[list[str], str]
Mesh = Annotated[list[int], mesh]

# ---- Settings to flags


class Parser(argparse.ArgumentParser):
    def __init__(self, doc: str | None) -> None:
        paragraphs = (doc or "").split("\n\n")
        about = "\n\n".join(paragraphs[:2])
        super().__init__(description=about, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the flags)")


_Self = TypeVar("_Self", bound="Flags")


@dataclass(frozen=True)
class Flags:
    """Each field of a subclass is a flag. The comment beside it is its help, and a comment above heads a group."""

    # `given` names the flags that were typed.
    given: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False, kw_only=True)
    _declared: ClassVar[dict[str, tuple[Any, str, str]]]  # a class's own fields: their type, group and comment

    def __init_subclass__(cls) -> None:
        caller = sys._getframe(1)  # the class statement. Under runpy, nothing else tells which file it is in
        types = inspect.get_annotations(cls, globals=caller.f_globals, eval_str=True)
        below = linecache.getlines(caller.f_code.co_filename)[caller.f_lineno :]
        cls._declared = {name: (kind, "", "") for name, kind in types.items()}
        group = ""
        for line in itertools.takewhile(lambda line: line[0].isspace(), below):
            name = line.partition(":")[0].strip()
            if name.startswith("# "):
                group = line.strip()[2:]
            elif name in types:
                comment = line.partition("  # ")[2]
                cls._declared[name] = types[name], group, comment.strip()

    def fill(self: _Self, **values: Any) -> _Self:
        """New settings, with these values for the ones that are still AUTO."""
        still_open = {name: new for name, new in values.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **still_open)

    def unless_given(self: _Self, **values: Any) -> _Self:
        """New settings, with these values for the ones that were not typed."""
        return dataclasses.replace(self, **{name: values[name] for name in values.keys() - self.given})

    def pin(self: _Self, **values: Any) -> _Self:
        """New settings, with these values as if they had been typed: no rule will change them."""
        return dataclasses.replace(self, given=self.given.union(values), **values)

    def to_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}

    def check_ranges(self) -> None:
        """For settings that were made in Python, refuse the numbers that the flags would refuse."""
        for name, (kind, _, _) in _declared(type(self)).items():
            value, options = getattr(self, name), _options(kind)
            if options.get("metavar") in ("N", "X") and value is not getattr(type(self), name):
                try:
                    options["type"](repr(value) if isinstance(value, str) else str(value))
                except argparse.ArgumentTypeError as error:
                    raise UserError(f"{name} {error}") from None

    @classmethod
    def parse(cls: type[_Self], doc: str | None, argv: Sequence[str] | None, hidden: Collection[str] = ()) -> _Self:
        parser = Parser(doc)
        add_flags(parser, cls, hidden, defaults=False)
        typed = vars(parser.parse_args(argv))
        return cls().pin(**typed)


def add_flags(parser: Parser, settings: type[Flags], hidden: Collection[str] = (), defaults: bool = True) -> None:
    """Without `defaults`, the parser's result holds only the flags that were typed."""
    groups = {"": parser.add_argument}
    for name, (kind, group, comment) in _declared(settings).items():
        if group not in groups:
            groups[group] = parser.add_argument_group(group).add_argument
        value = getattr(settings(), name)
        if value is not None:
            comment += f" (default: {value})"
        elif type(None) not in get_args(kind):
            comment += " (default: derived)"
        text = argparse.SUPPRESS if name in hidden else comment.replace("%", "%%")
        default = value if defaults else argparse.SUPPRESS
        groups[group](flag(name), default=default, help=text, **_options(kind))


def _declared(settings: type[Flags]) -> dict[str, tuple[Any, str, str]]:
    """Each field's type, group and comment, as the last class to declare it has them."""
    fields = [field.name for field in dataclasses.fields(settings)]
    found: dict[str, tuple[Any, str, str]] = {}
    for cls in settings.__mro__:
        for name, declared in vars(cls).get("_declared", {}).items():
            if name in fields:
                found.setdefault(name, declared)
    return found


def _options(kind: Any) -> dict[str, Any]:
    """For argparse's add_argument."""
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "type": type(get_args(kind)[0])}
    if get_origin(kind) is not Annotated:
        return {"type": kind}
    plain, parse = get_args(kind)
    metavars = {int: "N", float: "X", list[int]: "DATA,MODEL"}
    nargs = "+" if plain == list[str] else None
    return {"type": parse, "metavar": metavars.get(plain), "nargs": nargs}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(values: dict[str, Any]) -> list[str]:
    """How a user would type each of these settings."""
    typed = []
    for name, value in values.items():
        if isinstance(value, bool):
            typed.append(flag(name if value else f"no_{name}"))
        else:
            typed.append(f"{flag(name)} {value}")
    return typed


def with_paths(values: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """A copy of some settings, in which every path and URL has been through `change`."""
    values = dict(values)
    for name in values.keys() & {*PATHS, "data", "out"}:
        if isinstance(values[name], list):
            values[name] = list(map(change, values[name]))
        elif values[name] not in (None, "", *TOKENIZERS):
            values[name] = change(values[name])
    return values


# ---- The settings that several scripts share


@dataclass(frozen=True)
class MachineSettings(Flags):
    # The machine
    data: str = "data"  # the folder of token files and downloads
    device: str | None = None  # cpu, cuda, cuda:1 or mps; without it, the best one here
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # 16 bits means mixed precision in training


@dataclass(frozen=True)
class FileSettings(Flags):
    # Reading files
    encoding: Encoding | None = None  # of the files that are not Unicode, such as cp1252
    allow_skips: bool = False  # go on even if over a tenth of the data cannot be used


@dataclass(frozen=True)
class ReadingSettings(FileSettings):
    # Reading files
    field: str | None = None  # the column or key that holds a table's text; without it, `text`
    split: Literal["files", "lines"] | None = None  # a document is a file or a row, as by default, or else a line


@dataclass(frozen=True)
class TableSettings(FileSettings):
    # Reading files
    columns: Columns | None = None  # the columns or keys of the prompt and the replies, if they are not recognised


@dataclass(frozen=True)
class PromptSettings(MachineSettings, TableSettings):
    # The machine
    plain: bool = False  # run only the formulas: no fused attention, and no KV cache
    int8: bool = False  # quantise the weights to 8 bits: a large model writes faster on a CPU, and a little worse


@dataclass(frozen=True)
class RunSettings(MachineSettings):
    """What decides nothing about learning. A resumed run may change any of these."""

    stage: ClassVar[str] = "train"  # the script whose runs these settings can resume
    hidden: ClassVar[list[str]] = []  # the flags that it inherits, and has no use for
    # The machine
    micro_batch: Count | None = None  # rows at a time on a device, for gradient accumulation: fewer need less memory
    compile: bool = False  # use torch.compile: a slow start, and then faster steps
    checkpoint_activations: bool = False  # compute each block again in the backward pass: slower, in far less memory
    shard: bool = False  # under torchrun, give each process only a slice of the weights and the optimizer's state
    plain: bool = False  # run only the formulas of the seven files: no fused attention, no KV cache, and no --fast
    # Saving
    out: str = ""  # each stage has its own
    save_every: Count | None = None  # steps between checkpoints, besides every three minutes and on Ctrl-C
    keep: Count | None = None  # how many of those to keep: 3. Without either flag, a finished run keeps none
    resume: bool = False  # continue the run in --out, with the settings that it began with
    tensorboard: bool = False  # also write the log for TensorBoard, to the folder tensorboard in --out
