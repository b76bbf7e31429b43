"""The command line of a script that has several commands, and runs on a mesh."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence

from support.cli import arguments


def with_mesh_flags(parser: arguments.Parser) -> Callable[..., object]:
    """Add the flags that every command on a mesh has."""
    parser.add_argument("--mesh", type=arguments.mesh, metavar="DATA,MODEL", help="torchrun's processes (all on DATA)")
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (the best here)")
    return parser.add_argument


def parse(doc: str | None, parsers: dict[str, arguments.Parser], argv: Sequence[str] | None) -> tuple[str, Namespace]:
    """The first word chooses the parser for the rest."""
    first = arguments.Parser(doc)
    first.add_argument("command", choices=list(parsers))
    first.add_argument("flags", nargs="...", help="`COMMAND --help` lists them")
    chosen = first.parse_args(argv)
    parsers[chosen.command].prog += f" {chosen.command}"
    return chosen.command, parsers[chosen.command].parse_intermixed_args(chosen.flags)
