"""A user may edit `chat` in tokenizer.json. A typo there must be named, and not be learned as if it were text."""

from __future__ import annotations

import json
import re
from pathlib import Path

from support import UserError
from tokenizer import Tokenizer

_ROLES = ("system", "user", "assistant", "tool")


def load_tokenizer(path: Path) -> Tokenizer:
    try:
        tok = Tokenizer.load(path)
    except ValueError as error:
        if isinstance(error.__cause__, json.JSONDecodeError):
            raise UserError(f"{path} is broken JSON ({error.__cause__})") from None
        raise UserError(str(error) if error.__cause__ else f"{path}: {error}") from None
    if mistake := _mistake(tok):
        raise UserError(f"{path}: `chat` {mistake}")
    return tok


def _mistake(tok: Tokenizer) -> str | None:
    form = tok.spec.get("chat")
    if not isinstance(form, dict) or form.keys() != {"start", "system", "roles"} or not isinstance(form["roles"], dict):
        has = ", ".join(form) if isinstance(form, dict) else "none"
        return f"needs the keys start, system and roles, with an object in roles. It has {has}"
    for role in (*_ROLES, *form["roles"]):
        if not isinstance(pair := form["roles"].get(role), list) or len(pair) != 2:
            return f"needs a list of what opens and what closes the role {role!r}. Its roles are {form['roles']}"
    for text in (form["start"], form["system"], *(text for pair in form["roles"].values() for text in pair)):
        if not isinstance(text, str):
            return f"has {text!r} where it needs a text in quotation marks"
        if not tok.imported and (typos := set(re.findall(r"<\|[^\s<>]*>?|<\w+\|>", text)) - tok.markers.keys()):
            return f"has {min(typos)}, which is not one of the special tokens {', '.join(tok.markers)}"
    return None
