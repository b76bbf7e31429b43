"""Score checkpoints on text, on chats, on multiple-choice questions, or on the tasks of lm-evaluation-harness.

    python -m extras.evaluate runs/base/ckpt_final.pt --text held_out.txt
    python -m extras.evaluate runs/chat/ckpt_final.pt --chats my_chats.csv
    python -m extras.evaluate runs/smol.pt --choices hellaswag_val.jsonl
    python -m extras.evaluate runs/base/ckpt_final.pt runs/gpt2.pt --held-out data --tasks hellaswag arc_easy

A language model cannot pick "B". So it reads the question with each choice in turn, and its answer is the choice that
surprises it least. A long choice has more tokens to be surprised by, so a second score divides by the length.
"""

import argparse
import functools
import json
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import sample
import sft
import train
from extras.mesh import like_lengths
from model import GPT
from support import UserError, chats, checkpoint, corpus, files, flags, int8, splits
from support.console import blaming, need, progress, run_script, show
from support.flags import MachineSettings, ReadingSettings, add_flags
from support.machine import Machine
from support.readers import tables
from support.readers.messages import is_learned
from tokenizer import Chat, Tokenizer

_BATCH_TOKENS = 2048  # how many the model reads at once, which bounds the memory that their logits take
_WANTED = "ctx, endings and label (HellaSwag), or question, choices and answerKey (ARC)"
_UNSPACED = "\\u3040-\\u30ff\\u3400-\\u9fff"  # Chinese and Japanese have no spaces, so each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}{re.escape(string.punctuation)}“”‘’«»¿¡…—–。、，！？：；]+")


_Pair = tuple[str, str]  # a prompt, and an ending for it


class _Question(NamedTuple):
    prompt: str
    choices: list[str]
    answer: int


def _score_text(model: GPT, tok: Tokenizer, saved: dict[str, Any], args: argparse.Namespace, machine: Machine) -> str:
    """The text is cut into documents and windows as it was for pretraining, unless the flags say otherwise."""
    about = saved.get("corpus", {})
    context = min(1024, model.config.context)
    if about:
        context = saved["args"]["context"]
    context = args.context or context
    if context > model.config.context:
        raise UserError(f"--context {context:,} is longer than this model's: pass at most {model.config.context:,}")
    args.split = args.split or about.get("recipe", {}).get("split")
    if args.text:
        tokens = corpus.encode(tok, args.text, vars(args), args.data)
    else:
        folder = args.held_out or args.data
        text = corpus.load(folder)
        if not text or len(text.val) < 2:
            raise UserError(f"{folder} has no held-out text: name a --data folder of train.py, or give --text a file")
        if not args.held_out and text.about["id"] != about.get("id"):
            remedy = f"give --text a file, or pass --held-out {folder} in its place"
            raise UserError(f"{folder} does not hold the text that this model was pretrained on: {remedy}")
        tokens = _held_out(text, tok)
    machine.micro_batch = max(1, _BATCH_TOKENS // context)
    loss, bpb = train.evaluate(model, train.text_rows(tokens, context), tok, machine)
    return f"text: {bpb:.4f} bits per byte, loss {loss:.4f} on {len(tokens) - 1:,} tokens"


def _held_out(text: corpus.Corpus, tok: Tokenizer) -> np.ndarray:
    """The validation text in the model's own tokens. They are the same bytes, so its bits per byte compare."""
    if tok.token_bytes == text.tokenizer.token_bytes:
        return text.val
    starts = np.flatnonzero(text.val == text.tokenizer["<|endoftext|>"])
    ids = []
    for document in np.split(text.val, starts[starts > 0]):
        ids += [tok["<|endoftext|>"], *tok.encode(text.tokenizer.text(document))]
    return np.array(ids)


# ---- Chats


def _chat_rows(tok: Tokenizer, conversations: list[Chat], context: int, allow_skips: bool) -> tuple[train.Rows, int]:
    """Packed rows, and their length. It grows past the model's context as it does in sft.py, up to 2,048 tokens."""
    whole = sft.render(conversations, tok)
    longest = max(len(mask) for _, mask in whole)
    context = min(max(context, 2048), longest)
    fitting = sft.shorten(whole, context)
    total = sum(mask.sum() for _, mask in whole)
    lost = total - sum(mask.sum() for _, mask in fitting)
    what = f"{lost:,} of {total:,} tokens of the replies lie beyond a context of {context:,}"
    splits.leave_out(lost, total, what, "Shorten them", allow_skips)
    return sft.chat_rows(fitting, context), context


def _score_replies(model: GPT, tok: Tokenizer, conversations: list[Chat], each: bool) -> str:
    """Let the model write each reply itself, after the turns that came before it."""
    exact, f1s = 0, []
    for chat in progress(iterable=conversations, unit="chat"):
        for i, turn in enumerate(chat):
            if i == 0 or not is_learned(turn):
                continue
            wanted = turn["content"]
            room = 2 * len(tok.encode(wanted)) + 32  # a reply may run on and on
            if len(tok.render(chat[: i + 1])[0]) > model.config.context + 2:  # it has been counted as lost
                break
            said = sample.complete(model, tok, chat[:i], sample.Sampling(max_tokens=room, temperature=0))
            exact += said == wanted
            f1s.append(_word_f1(said, wanted))
            if each:
                question = chat[i - 1]["content"]
                show(f"question: {question}\nreply:    {said}\nwanted:   {wanted}\nF1:       {f1s[-1]:.2f}\n")
    count = max(1, len(f1s))
    f1 = sum(f1s) / count
    return f"{exact:,} of {len(f1s):,} reproduced exactly ({exact / count:.1%}); word overlap (F1) {f1:.3f}"


def _word_f1(said: str, wanted: str) -> float:
    """The harmonic mean of the share of its words that were wanted (precision) and of those that it said (recall)."""
    ours = Counter(_WORD.findall(said.casefold()))
    theirs = Counter(_WORD.findall(wanted.casefold()))
    words = (ours + theirs).total()
    if not words:
        return float(said == wanted)
    return 2 * (ours & theirs).total() / words


# ---- Multiple-choice questions


def _choices(row: dict[str, Any]) -> tuple[list[Any], list[Any] | None]:
    """The row's choices, and their labels if it gives them any."""
    choices = row.get("endings") or row["choices"]
    if isinstance(choices, str):  # a CSV holds them as JSON text
        choices = json.loads(choices)
    if isinstance(choices, dict):
        choices = tables.lower(choices)
        return choices["text"], choices["label"]
    if any(isinstance(choice, dict) for choice in choices):
        choices = list(map(tables.lower, choices))
        return [choice["text"] for choice in choices], [choice["label"] for choice in choices]
    return choices, None


def _prompt(row: dict[str, Any]) -> str:
    """It is worded as in lm-evaluation-harness, so that the scores compare with published ones."""
    if "endings" not in row:
        asked = row.get("stem") or row["question"]
        if not asked:
            raise UserError("its question is empty")
        return f"Question: {asked}\nAnswer:"
    prompt = f"{row['ctx_a']} {(row['ctx_b'] or '').capitalize()}" if "ctx_a" in row else str(row["ctx"])
    if row.get("activity_label"):
        return f"{row['activity_label']}: {prompt}"
    return prompt


def _readings(row: dict[str, Any]) -> dict[str, _Question]:
    """The row's question, for each way in which its answer may name a choice."""
    if isinstance(row.get("question"), dict):  # ARC as its makers publish it
        row = row | tables.lower(row["question"])
    texts, labels = _choices(row)
    if not isinstance(texts, list) or len(texts) < 2 or "" in map(tables.key, texts):
        raise UserError("it needs a list of two or more choices, none of them empty")
    answer = row.get("answerkey", row.get("answer", row.get("label", "")))
    ways = {"place": range(len(texts)), "letter": string.ascii_lowercase, "text": texts}
    if labels is not None:
        ways = {"label": labels}
    elif isinstance(answer, int) and set(map(type, texts)) == {str}:  # in JSON, 2 is not "2"
        del ways["text"]

    texts = [files.clean(str(text)) for text in [_prompt(row), *texts]]
    if "endings" in row:
        texts = list(map(_without_tags, texts))
    prompt, *choices = texts
    answer = tables.key(answer)
    readings = {}
    for way, names in ways.items():
        keys = list(map(tables.key, names))[: len(choices)]
        if answer in keys:
            readings[way] = _Question(prompt, choices, keys.index(answer))
    if not readings:
        raise UserError(f"its answer {answer!r} names none of its choices")
    return readings


def _without_tags(text: str) -> str:
    """HellaSwag's rows from wikiHow have marks like [header] and [title] in them."""
    text = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[.*?\]", "", text).replace("  ", " ")


def _read_questions(name: str, encoding: str | None, data: Path) -> list[_Question]:
    found = []
    for path in files.find([name], data):
        for place, row in tables.rows(path, lambda keys: "endings" in keys or "choices" in keys, _WANTED, encoding):
            try:
                found.append(_readings(row))
            except (KeyError, TypeError, AttributeError, json.JSONDecodeError):
                raise UserError(f"{place}: a row needs {_WANTED}") from None
            except ValueError as error:
                raise UserError(f"{place}: {error}") from None
    if not found:
        raise UserError(f"{name} holds no questions")
    readings = []
    for way in set(found[0]).intersection(*found):  # one way must fit every row, and no other may disagree
        readings.append([row[way] for row in found])
    if not readings or any(reading != readings[0] for reading in readings):
        raise UserError(f"in {name}, an answer may be a choice's text or its place from 0: give each one as a letter")
    return readings[0]


@torch.no_grad()
def _likelihoods(model: GPT, tok: Tokenizer, pairs: list[_Pair], machine: Machine) -> dict[_Pair, tuple[float, bool]]:
    """For each prompt and ending: log p(ending | prompt), and whether greedy sampling would write that ending."""
    context = model.config.context
    rows, endings = {}, {}
    for pair in pairs:
        # A prompt opens as the model's texts did in training: with <|endoftext|> for ours, and with nothing for GPT-2.
        prompt = sample.text_prompt(tok, pair[0].rstrip())
        whole = "".join(pair)
        ending = sample.text_prompt(tok, whole)[len(prompt) :] if pair[0].strip() else tok.encode(whole)
        if len(ending) > context:
            raise UserError(f"{pair[1][:30]!r}... is longer than the model's context of {context:,}: it gets no score")
        rows[pair] = torch.tensor(prompt + ending)[-context - 1 :]  # a long prompt loses its start
        endings[pair] = len(ending)

    pairs = list(rows)  # each only once
    lengths = list(map(len, rows.values()))
    found = {}
    for numbers in progress(iterable=like_lengths(lengths, _BATCH_TOKENS), unit="batch"):
        batch = [pairs[number] for number in numbers]
        ids = pad_sequence([rows[pair] for pair in batch], batch_first=True).to(machine.device)
        scored = torch.zeros_like(ids, dtype=torch.bool)
        for i, pair in enumerate(batch):
            end = len(rows[pair])
            scored[i, end - endings[pair] : end] = True
        with machine.autocast():
            logits, _ = model.eval()(ids[:, :-1], at=scored[:, 1:])
        sizes = [endings[pair] for pair in batch]
        for pair, predicted, y in zip(batch, logits.split(sizes), ids[scored].split(sizes), strict=True):
            surprise = F.cross_entropy(predicted.float(), y, reduction="sum")
            found[pair] = -surprise.item(), predicted.argmax(-1).equal(y)
    return found


def _accuracy(right: list[bool]) -> str:
    """The share that is right, and its standard error."""
    p = np.mean(right)
    error = math.sqrt(p * (1 - p) / max(1, len(right) - 1))
    return f"{p:.2%} +- {error:.2%}"


def _score_choices(model: GPT, tok: Tokenizer, questions: list[_Question], machine: Machine, allow_skips: bool) -> str:
    fitting = []
    for question in questions:
        longest = max(len(tok.encode(f" {choice}")) for choice in question.choices)
        if longest <= model.config.context:
            fitting.append(question)
    lost = len(questions) - len(fitting)
    what = f"{lost:,} of {len(questions):,} questions have too long a choice"
    splits.leave_out(lost, len(questions), what, "Shorten them", allow_skips)

    pairs = []
    for prompt, choices, _ in fitting:
        pairs += [(prompt, f" {choice}") for choice in choices]
    found = _likelihoods(model, tok, pairs, machine)
    plain, by_length = [], []
    for prompt, choices, answer in fitting:
        surprise = -np.array([found[prompt, f" {choice}"][0] for choice in choices])
        per_character = surprise / [max(1, len(choice)) for choice in choices]
        plain.append(surprise.argmin() == answer)
        by_length.append(per_character.argmin() == answer)
    chance = np.mean([1 / len(question.choices) for question in fitting])
    accuracy = f"{_accuracy(plain)}, or {_accuracy(by_length)} by length"
    return f"choices: accuracy {accuracy}, on {len(fitting):,} questions; chance is {chance:.2%}"


# ---- The tasks of lm-evaluation-harness


def _score_tasks(model: GPT, tok: Tokenizer, tasks: Any, args: argparse.Namespace, machine: Machine) -> str:
    """The harness words the questions and counts the right answers. It needs only likelihoods from the model."""

    class Adapter(need("lm_eval.api.model").LM):  # type: ignore[misc]
        def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
            pairs = [request.args for request in requests]
            found = _likelihoods(model, tok, pairs, machine)
            return [found[pair] for pair in pairs]

        def generate_until(self, requests: list[Any]) -> NoReturn:
            raise UserError(f"{requests[0].task_name} does not score given answers: use lm_eval on an exported model")

        loglikelihood_rolling = generate_until

    results = need("lm_eval").simple_evaluate(Adapter(), tasks=args.tasks, limit=args.limit, task_manager=tasks)
    return need("lm_eval.utils").make_table(results)


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("ckpts", nargs="+", metavar="CKPT")
    text = parser.add_mutually_exclusive_group().add_argument
    text("--text", nargs="*", metavar="PATH", help="bits per byte; with no PATH, on the text that the run held out")
    text("--held-out", type=Path, metavar="DIR", help="or on the text that this data folder holds out, for any model")
    add("--chats", nargs="+", metavar="PATH", help="the loss on the replies, and how near its own replies come")
    add("--replies", action="store_true", help="print each reply to --chats, beside the one that was wanted")
    add("--columns", nargs=2, metavar=("QUESTION", "ANSWER"), help="the two columns or keys of --chats to score on")
    add("--choices", metavar="PATH", help="accuracy on a HellaSwag- or ARC-style file")
    add("--tasks", nargs="+", metavar="TASK", help="tasks of lm-evaluation-harness: their names, or .yaml files")
    add("--context", type=flags.count, help="tokens in a window of --text (as in training)")
    add("--limit", type=flags.count, metavar="N", help="only the first N documents, chats or questions")
    add("--int8", action="store_true", help="with the weights quantised, as sample.py --int8 has them")
    add_flags(parser, ReadingSettings)
    add_flags(parser, MachineSettings)
    args = parser.parse_args(argv)
    on_text = args.text is not None or args.held_out
    if not (on_text or args.chats or args.choices or args.tasks):
        raise UserError("name something to score on: --text, --held-out, --chats, --choices or --tasks")
    if args.replies and not args.chats:
        raise UserError("--replies prints the replies to --chats: name a file of chats")
    if args.int8 and args.dtype == "auto":
        args.dtype = "float32"
    machine = Machine(args.device, args.dtype)
    args.data = Path(args.data)

    # The files are read first, so that a mistake in one is found before any long work.
    conversations: list[Chat] = []
    for name in args.chats or []:  # of a data set's folder, the held-out split
        read = functools.partial(chats.read, name, args.encoding, args.data, args.columns, allow_skips=args.allow_skips)
        conversations += read(split="validation") or read(split="test") or read()
    conversations = conversations[: args.limit]
    if args.choices:
        questions = _read_questions(args.choices, args.encoding, args.data)
    if args.tasks:
        tasks = need("lm_eval.tasks").TaskManager()
        with blaming("lm_eval cannot load these tasks", "`lm_eval ls tasks` lists their names."):
            tasks.load(args.tasks)

    for path in args.ckpts:
        model, tok, saved = checkpoint.load(path, args.data)
        longer = model  # the same weights, with room for the longest chat
        if conversations:
            rows, context = _chat_rows(tok, conversations, model.config.context, args.allow_skips)
            if context > model.config.context:
                longer = checkpoint.resized(model, context=context)
        for one in {model, longer}:
            one.to(machine.device)
            if args.int8:
                int8.quantize(one)

        if len(args.ckpts) > 1:
            show(path)
        if on_text:
            show(_score_text(model, tok, saved, args, machine))
        if conversations:
            machine.micro_batch = max(1, _BATCH_TOKENS // context)
            loss, _ = train.evaluate(longer, rows, tok, machine)
            show(f"chats: loss {loss:.4f} on the replies; {_score_replies(longer, tok, conversations, args.replies)}")
        if args.choices:
            show(_score_choices(model, tok, questions[: args.limit], machine, args.allow_skips))
        if args.tasks:
            show(_score_tasks(model, tok, tasks, args, machine))


if __name__ == "__main__":
    run_script(main)
