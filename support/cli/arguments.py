"""Command-line flags: the parser, and the ranges that a value may have."""

import argparse
import io
import math
import os
from collections.abc import Callable
from typing import Any, NoReturn

from support import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, doc: str | None) -> None:
        about = "\n\n".join((doc or "").split("\n\n")[:2])
        super().__init__(description=about, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the flags)")


def number(kind: type, allowed: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if math.isfinite(value := kind(text)) and allowed(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")

    return parse


def between(low: float, high: float) -> Callable[[str], float]:
    return number(float, lambda x: low <= x <= high, f"from {low:,g} to {high:,.0f}")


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
    return name.lower().startswith(("http://", "https://"))


def absolute(name: str) -> str:
    """A name that still means the same from another working directory."""
    return name if is_url(name) else os.path.abspath(os.path.expanduser(name))


def mesh(text: str) -> list[int]:
    if text.count(",") != 1:
        raise argparse.ArgumentTypeError(f"must be two numbers, as in 4,2, not {text}")
    return [count(part) for part in text.split(",")]
