"""What the checkpoints of earlier releases left unsaid. Today's defaults must not decide that."""

from __future__ import annotations

import math
from typing import Any


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's content, as today's format has it."""
    if content.get("format", 0) >= 3:
        return content
    if content.get("kind", "gpt") == "gpt":
        content["config"] = {"vocab": 4096, "depth": 3, "heads": 4, "tied": True} | content["config"]
    args = content.get("args")
    if not isinstance(args, dict) or "steps" not in args:
        return content
    content.setdefault("stage", "sft" if "base" in args else "train")
    if args.get("system") and "tokenizer" in content and content["stage"] != "extras.rl":
        content["tokenizer"]["chat"]["system"] = args["system"]  # a model remembers the text that it was tuned with

    implied: dict[str, Any] = {"grad_clip": 1.0, "plain": False, "allow_skips": True, "cooldown": 0.7}
    implied |= {"warmup": min(20, args["steps"] // 10), "eval_every": max(50, min(1000, math.ceil(args["steps"] / 8)))}
    if content["stage"] == "train":
        implied |= {"fast": not args.get("plain"), "from_counts": False, "softmax_draw": "uniform"}
    elif content["stage"] in ("sft", "extras.lora"):
        implied |= {"replay": 0.0, "join": False}
    content["args"] = implied | args
    if "optimizer" in content:  # a stopped run goes on with all of its data, whatever would be held out today
        content["first"] = {} if content.get("first_loss") is None else {"loss": content["first_loss"]}
        content["for_resuming"] = content.get("for_resuming", {}) | {"every_split": True, "held_out": []}
    return content
