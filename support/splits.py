"""The chats, pairs or tasks that a run trains on, and those that it is scored on.

Nothing is kept from training for the score's sake. Whatever is trained on is left out of the score.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from support import UserError, chats, demo, files, resume
from support.checkpoint import Start
from support.console import note
from support.flags import absolute
from support.machine import Machine
from support.readers.messages import as_context, is_learned
from tokenizer import Chat

if TYPE_CHECKING:
    from sft import AnySettings, FineTuning

_T = TypeVar("_T")


def read(
    reader: Callable[..., list[_T]], names: Sequence[str], args: FineTuning, start: Start, machine: Machine
) -> tuple[list[list[_T]], list[_T]]:
    """What each name holds to train on, and what their folders have published for validation."""
    machine.check_shared(args.out)
    options = args.encoding, args.data, args.columns

    def read_all(split: str) -> list[list[_T]]:
        return [reader(name, *options, allow_skips=args.allow_skips, split=split) for name in names]

    if start.memory.get("every_split"):  # a stopped run from before format 3
        return machine.on_rank_zero(lambda: read_all("all")), []
    train, val = machine.on_rank_zero(lambda: (read_all("train"), read_all("validation")))
    return train, joined(val)


def joined(lists: Iterable[Iterable[_T]]) -> list[_T]:
    return list(itertools.chain(*lists))


def check_sources(
    start: Start, data: list[list[Any]], names: Sequence[str] | None, paths: Sequence[str | None]
) -> None:
    """Note digests of what was read for each of the `names`, and of further files. A resumed run must find the same."""
    start.sources = [files.digest_of(joined(data), digits=64)]
    for path in paths:
        start.sources.append(files.digest(resume.still_there(path)) if path else "")
    if not start.resumed:
        return
    saved = start.content["sources"]
    if saved in (start.sources, [files.digest_of(items, digits=64) for items in data]):  # as format 3 has sft.py's
        return
    shown = [files.shareable(name, keep_path=True) for name in names or ["the default data"]]
    for name, digest in zip([" or ".join(shown), *paths], start.sources, strict=True):
        if digest not in saved:
            remedy = "put it back, go on with the flatgpt that began the run, or start anew"
            raise UserError(f"{name} has changed since this run began, or now reads otherwise: {remedy}")


def read_chats(args: AnySettings, start: Start, machine: Machine) -> tuple[list[Chat], list[Chat], AnySettings]:
    """The chats to train on, those to validate on, and the settings with their --val-frac."""
    if args.val_chats and args.val_frac and not start.resumed:
        raise UserError("--val-chats and --val-frac both choose the chats to validate on: leave one out")
    default = Path(absolute(args.data), "chats.jsonl")
    names = args.chats or [str(default)]
    if names == [str(default)]:
        machine.on_rank_zero(lambda: None if default.exists() else demo.write_chats(default))

    reader = functools.partial(chats.read, system=args.system)
    found, val = read(reader, names, args, start, machine)
    if args.val_chats:
        given, published = read(reader, args.val_chats, args, start, machine)
        val = published or joined(given)
    read_again = [args.base] if args.stage == "extras.lora" else []
    check_sources(start, found, names, read_again)
    every = joined(found)
    remember_system(args.system, every, start)

    args = args.fill(val_frac=0.0 if val or len(every) < 500 else 0.03)  # a short file is taught whole
    train, held = hold_out(every, args.val_frac, start.memory)
    if not (val or held):
        note("too few chats to validate on: training on all of them. --val-chats takes a file of others")
    return train, untrained_replies(val + held, train), args


def remember_system(given: str | None, found: list[Chat], start: Start) -> None:
    """The system text of --system, or the one that every chat has, becomes the model's default."""
    texts = set(map(system_text, found))
    system = given or (len(texts) == 1 and texts.pop())
    if system and not start.resumed:
        start.tok.spec["chat"] = start.tok.spec["chat"] | {"system": system}


def system_text(chat: Chat) -> str | None:
    return chat[0]["content"] if chat[0]["role"] == "system" else None


def hold_out(
    items: list[_T], share: float, memory: dict[str, Any], content: Callable[[_T], object] = lambda item: item
) -> tuple[list[_T], list[_T]]:
    """The items to train on, and about a `share` of them to validate on, unless they are too few to spare any.

    An item's content decides its side. So copies stay together, and nothing changes sides when the file grows.
    """
    never_trained = set(memory.get("held_out", ()))  # by a stopped run of format 3
    every = []
    train: list[_T] = []
    val: list[_T] = []
    for item in items:
        digest = files.digest_of(content(item), digits=64)
        if digest not in never_trained:
            side = val if int(digest[:8], 16) / 16**8 < share else train
            side.append(item)
            every.append(item)
    if not train or len(every) * share < 1:
        return every, []
    return train, val


def untrained_replies(val: list[Chat], train: list[Chat]) -> list[Chat]:
    """The chats to validate on, in which a reply is only context if it is trained on, with the message it answers."""
    if not val:
        return []
    trained: set[tuple[str, str]] = set()
    for chat in train:
        trained.update(_exchanges(chat).values())
    kept, replies, left_out = [], 0, 0
    for chat in map(list, val):
        for i, exchange in _exchanges(chat).items():
            replies += 1
            if exchange in trained:
                left_out += 1
                chat[i] = as_context(chat[i])
        if any(map(is_learned, chat)):
            kept.append(chat)
    say_unscored(left_out, replies, "replies")
    return kept


def _exchanges(chat: Chat) -> dict[int, tuple[str, str]]:
    """By the place of each reply that is learned: the words of the turn before it, and its own."""
    texts = ["", *(words(turn["content"]) for turn in chat)]
    return {i: (texts[i], texts[i + 1]) for i, turn in enumerate(chat) if is_learned(turn)}


def words(text: str) -> str:
    """A text without what makes no difference to a copy: letter case, spacing, quotation marks and the last stop."""
    unquoted = re.sub("[\"'“”‘’]", "", text.casefold())
    return " ".join(unquoted.split()).rstrip(" .?!")


def say_unscored(left_out: int, total: int, what: str) -> None:
    if left_out:
        outcome = "so they are not scored" if left_out < total else "so this run gets no score"
        note(f"{left_out:,} of the {total:,} {what} to validate on are also trained on, {outcome}")


def check_replies_left(whole: list[np.ndarray], short: list[np.ndarray], what: str, args: FineTuning) -> None:
    """Count the replies that `sft.shorten` has cut off or left out."""

    def replies(examples: list[np.ndarray]) -> int:
        return sum(np.sum(np.diff(mask, append=0) < 0) for _, mask in examples)

    longest = max((example.shape[1] for example in whole), default=0)
    check_context(replies(short), replies(whole), f"replies in the {what} lie beyond", longest, args)


def check_context(left: int, total: int, what: str, longest: int, args: FineTuning) -> None:
    """`what` reads like "pairs are too long for"."""
    cause = f"{total - left:,} of the {total:,} {what} the context of {args.context}"
    leave_out(total - left, total, cause, f"Pass a larger --context, up to {longest}", args.allow_skips)


def leave_out(lost: int, total: int, cause: str, remedy: str, allow_skips: bool) -> None:
    """The rule for lost data, and a note of any loss. Even with --allow-skips, something must be left."""
    if not lost:
        return
    if lost == total:
        raise UserError(f"{cause}.\n{remedy}.")
    files.check_lost(lost, total, cause, remedy, allow_skips)
    note(f"{cause}. They are left out")
