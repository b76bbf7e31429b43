"""sample.py's input and output: messages, the commands of a chat, and text that is printed as it comes."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from support import UserError
from support.console import note, show
from tokenizer import Chat, Tokenizer

if TYPE_CHECKING:
    from sample import Settings

_QUOTES = '"""'
_COMMAND = re.compile(r"(/[A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)  # a path such as /usr/bin/env is not one
_END = "Ctrl-Z then Enter" if sys.platform == "win32" else "Ctrl-D"
_HELP = f'''/undo          take back the last message and its reply
/reset         forget the conversation, and keep the system text
/system TEXT   set the system text; /system alone removes it
/help          show this
"""            on a line of its own, begins a message of several lines, and ends it. A paste is one message too
Ctrl-C stops a reply, and {_END} ends the chat.'''


def check_flags(args: Settings) -> None:
    """Refuse those of sample.py that contradict each other."""
    if args.min_tokens > args.max_tokens:
        raise UserError("--min-tokens is above --max-tokens: lower it")
    if args.samples > 1e6:
        raise UserError("that is over a million texts: ask for fewer --samples")
    if args.system and not args.chat:
        raise UserError("--system is for chats, and this model continues text: add --chat to try it all the same")
    if args.prompts and (args.prompt is not None or args.samples > 1):
        raise UserError("--prompts takes one reply to each prompt: leave out --prompt, --stdin and --samples")
    if args.chat and args.prompt is None and args.samples > 1:
        raise UserError("a conversation takes one reply at a time: give --samples a --prompt")


def messages(chat: Chat | None = None) -> Iterator[str]:
    """Each message on standard input. A command is not a message: it is carried out on `chat`, in place."""
    _check_open()
    chat = [] if chat is None else chat
    terminal, first_turns = sys.stdin.isatty(), len(_turns(chat))
    if terminal:
        with contextlib.suppress(ImportError):  # Windows has none, and its console does this by itself
            import readline  # noqa: F401  (importing it gives input() a history and arrow keys)
        note(f"Type a message. /help lists the commands, and {_END} ends the chat.")
    while (lines := _entry(terminal)) is not None:
        quoted = lines[0].strip() == _QUOTES
        text = _joined(lines[1:] if quoted else lines)
        if len(lines) == 1:
            text = text.strip()
        if not quoted and (command := _COMMAND.fullmatch(text)):
            done = _obey(command[1].lower(), command[2] or "", chat, first_turns)
            if done and terminal:
                note(done)
        elif text:
            yield text
    show("", end="\n" * terminal)


def _entry(terminal: bool) -> list[str] | None:
    """The next line, with those that belong to it: up to the closing quotes, or the rest of a paste."""
    typed_ahead = terminal and _is_waiting(0)  # lines that were typed during a reply are not a paste
    if (first := _line("you> " * terminal)) is None:
        return None
    lines = [first]
    if first.strip() == _QUOTES:
        while (line := _line("...> " * terminal)) is not None and line.rstrip() != _QUOTES:
            lines.append(line)
        if line is None:
            note(f"the input ended before the closing {_QUOTES}, so all the rest is one message")
    else:  # nobody types a line in a twentieth of a second
        while terminal and not typed_ahead and _is_waiting(0.05) and (line := _line("...> ")) is not None:
            lines.append(line)
    return lines


def _line(prompt: str) -> str | None:
    try:
        return input(prompt).removeprefix("\ufeff").removesuffix("\r")
    except EOFError:
        return None


def _joined(lines: list[str]) -> str:
    """Without the blank lines around them. The first one keeps its indentation, as code needs."""
    return re.sub(r"\A\s*\n", "", "\n".join(lines)).rstrip()


def _is_waiting(seconds: float) -> bool:
    """Whether the terminal has more input, now or within this time."""
    if sys.platform == "win32":  # there, select takes only sockets
        import msvcrt

        time.sleep(seconds)
        return bool(msvcrt.kbhit())
    import select

    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _turns(chat: Chat) -> Chat:
    """All but the system text."""
    return chat[1:] if chat and chat[0]["role"] == "system" else chat[:]


def _obey(command: str, text: str, chat: Chat, first_turns: int) -> str | None:
    """Carry out a command, and return what to confirm. The turns that the chat began with always stay."""
    turns = _turns(chat)
    system = chat[: len(chat) - len(turns)]
    if command in ("/help", "/?"):
        note(_HELP)
    elif command == "/system":
        chat[:] = [{"role": "system", "content": text}, *turns] if text else turns
        return "(the system text is set)" if text else "(the system text is removed)"
    elif command not in ("/reset", "/undo"):
        note(f"{command} is not a command, so nothing was sent: see /help. To send it, put it between {_QUOTES} lines")
    elif text:
        note(f"{command} takes no text after it, so nothing was done")
    elif command == "/reset":
        chat[:] = system + turns[:first_turns]
        return "(a new conversation)"
    elif len(turns) > first_turns:
        while chat[-1]["role"] != "user":  # the reply, and any calls and results of extras/tools.py
            chat.pop()
        chat.pop()
        return "(the last exchange is forgotten)"
    else:
        note("there is nothing to undo")
    return None


def whole_input(after: str | None, is_message: bool) -> str:
    """All of standard input, as a paragraph `after` some other text."""
    _check_open()
    if sys.stdin.isatty():
        note(f"Type or paste the prompt, and end it with {_END} on a new line.")
    text = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n")
    if not text.strip():
        raise UserError("--stdin found no text on standard input: pipe some in, or leave the flag out")
    if is_message:
        text = text.rstrip("\n")
    return f"{after}\n\n{text}" if after else text


def _check_open() -> None:
    if sys.__stdin__ is None:
        raise UserError("standard input is closed, so there is nothing to answer: pass --prompt")


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """At a terminal, a mistake or Ctrl-C costs only its message. A pipeline ends, or a reply would be missing."""
    try:
        yield
    except (UserError, KeyboardInterrupt) as error:
        if not sys.stdin.isatty():
            raise
        note(f"not sent: {error}" if error.args else "\n(stopped, and forgotten)")


def as_text(tok: Tokenizer, prompt: list[int], kept: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """What the tokens add to the prompt's text, piece by piece. They follow `kept`, which `sample.heal` left."""
    tokens = (token for token in tokens if token not in tok.special_tokens.values())
    pieces = tok.decode_each(itertools.chain(kept, tokens))  # what an id reads as can depend on those before it
    pieces = itertools.islice(pieces, len(kept), None)
    if kept != prompt:
        spaces = len(tok.token_bytes[prompt[-1]])
        yield next(pieces, "")[spaces:]
    yield from pieces


def print_as_it_comes(pieces: Iterable[str], lead: str = "", stoppable: bool = False) -> str:
    """Returns the pieces' text. If `stoppable`, Ctrl-C at a terminal ends only this text, and not the script."""
    text = ""
    show(lead, end="")
    try:
        for piece in pieces:
            text += piece
            show(piece, end="")
    except KeyboardInterrupt:
        if not (stoppable and sys.stdin.isatty()):
            raise
    show("")
    return text


def print_samples(texts: Iterable[str], lead: str) -> None:
    for i, text in enumerate(texts):
        if i:
            show("---")
        show(lead + text)
