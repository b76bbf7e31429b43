"""How a dataclass of settings becomes a script's flags, and the settings that decide nothing about learning."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import itertools
import linecache
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from support import files
from support.cli import arguments

AUTO: Any = None  # the stage derives this setting, unless it is given


class _Flag:
    def __init__(self, **options: Any) -> None:
        self.options = options  # for argparse's add_argument


# A setting's type may carry the options of its flag. Plain int, float, str and bool work too.
Count = Annotated[int, _Flag(type=arguments.count, metavar="N")]
Whole = Annotated[int, _Flag(type=arguments.whole, metavar="N")]
Positive = Annotated[float, _Flag(type=arguments.positive, metavar="X")]
Amount = Annotated[float, _Flag(type=arguments.amount, metavar="X")]
Fraction = Annotated[float, _Flag(type=arguments.fraction, metavar="X")]
Share = Annotated[float, _Flag(type=arguments.number(float, lambda x: 0 <= x <= 1, "from 0 to 1"), metavar="X")]
Probability = Annotated[float, _Flag(type=arguments.share, metavar="P")]
File = Annotated[str, _Flag(type=files.absolute, metavar="FILE")]
Paths = Annotated[list[str], _Flag(type=files.absolute, metavar="PATH", nargs="+")]
Columns = Annotated[list[str], _Flag(metavar=("QUESTION", "ANSWER"), nargs=2)]
Encoding = Annotated[str, _Flag(type=arguments.encoding)]
Mesh = Annotated[list[int], _Flag(type=arguments.mesh, metavar="DATA,MODEL")]
_Vocab = Annotated[int, _Flag(type=arguments.number(int, lambda n: 1 <= n <= 2**20, "from 1 to 1048576"), metavar="N")]
_Tokenizer = Annotated[
    str, _Flag(type=lambda name: name if name in ("bpe", "unigram", "char") else files.absolute(name))
]

_Self = TypeVar("_Self", bound="Flags")


@dataclass(frozen=True)
class Flags:
    """Each field of a subclass is a flag. The comment beside it is its help, and a comment above heads a group."""

    given: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False)  # the flags typed
    _declared: ClassVar[dict[str, tuple[Any, str, str]]]  # a class's own fields: their type, group and comment

    def __init_subclass__(cls) -> None:
        caller = sys._getframe(1)  # the class statement. Under runpy, nothing else tells which file it is in
        types = inspect.get_annotations(cls, globals=caller.f_globals, eval_str=True)
        below = linecache.getlines(caller.f_code.co_filename)[caller.f_lineno :]
        cls._declared, group = {name: (kind, "", "") for name, kind in types.items()}, ""
        for line in itertools.takewhile(lambda line: line[0].isspace(), below):
            if line.lstrip().startswith("# "):
                group = line.strip()[2:]
            elif (name := line.partition(":")[0].strip()) in types:
                cls._declared[name] = types[name], group, line.partition("  # ")[2].strip()

    def fill(self: _Self, **values: Any) -> _Self:
        """New settings, with these values for the ones that are still AUTO."""
        return dataclasses.replace(self, **{name: new for name, new in values.items() if getattr(self, name) is None})

    def unless_given(self: _Self, **values: Any) -> _Self:
        """New settings, with these values in place of the defaults."""
        return dataclasses.replace(self, **{name: new for name, new in values.items() if name not in self.given})

    def to_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "given"}

    @classmethod
    def of(cls: type[_Self], args: object) -> _Self:
        """These settings from an argparse.Namespace, as older scripts pass it."""
        if isinstance(args, cls):
            return args
        values = {name: value for name in cls().to_dict() if (value := getattr(args, name, None)) is not None}
        return cls(given=frozenset(values), **values)

    @classmethod
    def parse(cls: type[_Self], doc: str | None, argv: Sequence[str] | None, hidden: Collection[str] = ()) -> _Self:
        parser = arguments.Parser(doc)
        add_flags(parser, cls, hidden, defaults=False)
        typed = vars(parser.parse_args(argv))
        return cls(given=frozenset(typed), **typed)


def add_flags(
    parser: arguments.Parser, settings: type[Flags], hidden: Collection[str] = (), defaults: bool = True
) -> None:
    """Without `defaults`, the parser's result holds only the flags that were typed."""
    values, groups = settings().to_dict(), {"": parser.add_argument}
    for cls in settings.__mro__:
        for name, (kind, group, comment) in vars(cls).get("_declared", {}).items():
            if name not in values:  # a class variable, or a field that a subclass has declared anew
                continue
            value = values.pop(name)
            if group not in groups:
                groups[group] = parser.add_argument_group(group).add_argument
            shown = "derived" if value is None and type(None) not in get_args(kind) else value
            text = comment if shown is None else f"{comment} (default: {shown})"
            groups[group](
                flag(name),
                default=value if defaults else argparse.SUPPRESS,
                help=argparse.SUPPRESS if name in hidden else text.replace("%", "%%"),
                **_options(kind),
            )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(values: dict[str, Any]) -> list[str]:
    """How a user would type each of these settings."""
    return [
        flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {value}"
        for name, value in values.items()
    ]


def _options(kind: Any) -> dict[str, Any]:
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Annotated:
        return get_args(kind)[1].options
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "type": type(get_args(kind)[0])}
    return {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}


@dataclass(frozen=True)
class MachineSettings(Flags):
    # The machine
    data: str = "data"  # the folder of token files and downloads
    device: str | None = None  # cpu, cuda, cuda:1 or mps; without it, the best one here
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # 16 bits means mixed precision in training


@dataclass(frozen=True)
class RunSettings(MachineSettings):
    """A resumed run may change any of these."""

    stage: ClassVar[str] = "train"  # the script whose runs these settings can resume
    # The machine
    micro_batch: Count | None = None  # rows at a time on a device, for gradient accumulation: fewer need less memory
    compile: bool = False  # use torch.compile: a slow start, and then faster steps
    checkpoint_activations: bool = False  # compute each block again in the backward pass: slower, in far less memory
    # The data
    allow_skips: bool = False  # go on even if over a tenth of the data cannot be used
    # Saving
    out: str = ""  # each stage has its own
    save_every: Count | None = None  # steps between checkpoints, besides every three minutes and on Ctrl-C
    keep: Count = 3  # how many of those checkpoints to keep
    resume: bool = False  # continue the run in --out, with the settings that it began with
    tensorboard: bool = False  # also write the log for TensorBoard, to the folder tensorboard in --out


@dataclass(frozen=True)
class ReadingSettings(Flags):
    # The text
    field: str | None = None  # the column or key that holds a table's text; without it, `text`
    split: Literal["files", "lines"] | None = None  # a document is a file or a row, as by default, or else a line
    encoding: Encoding | None = None  # of the files that are not Unicode, such as cp1252


@dataclass(frozen=True)
class TextSettings(ReadingSettings):
    """What is not given stays as the --data folder was made, if there is no --text."""

    # The text
    text: Paths | None = None  # files, folders or URLs; without it, what --data holds, or else Python's library
    val_text: Paths | None = None  # the validation text; without it, passages are held out of --text
    limit: Count | None = None  # stop after this many documents
    tokenizer: _Tokenizer | None = None  # bpe, as by default; unigram; char; or a sentencepiece .model file
    vocab: _Vocab | None = None  # ids in the vocabulary; without it, a power of two near 2.5 * sqrt(bytes of text)
