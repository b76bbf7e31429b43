"""One of our checkpoints, as a folder that Hugging Face's transformers loads with no custom code.

    python -m extras.to_hf runs/chat/ckpt_final.pt --out runs/hf
    python -m extras.to_hf runs/lora/ckpt_final.pt --out runs/peft --adapter HuggingFaceTB/SmolLM2-135M-Instruct

The model is a Qwen or a Llama already, so its weights need only new names. The work is in the tokenizer, which is
rebuilt in the `tokenizers` library so that it gives the same ids. A fork may compute something else, so `_check`
compares the two before anything is saved. With --adapter, only the adapters of a LoRA run are saved, as peft has them.
"""

import json
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from extras import lora, weight_names
from model import GPT, Config
from support import UserError, checkpoint, flags, hub
from support.console import blaming, need, note, run_script
from tokenizer import Tokenizer

_CARD = """---
library_name: transformers
pipeline_tag: text-generation
---

# A {kind} model from flatgpt

A {name} of {params:,} parameters, with {cfg.depth} layers and a context of {cfg.context:,} tokens. {origin}

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder", dtype="float32")
print(generate({prompt}, max_new_tokens=60)[0]["generated_text"])
```

A small model repeats its training data and makes things up. Before sharing it, say here what it learned from, and
under which licence.

"""


def _tokenizer(tok: Tokenizer, chat: bool) -> Any:
    lib = need("tokenizers")
    if tok.imported:
        return lib.Tokenizer.from_str(tok.spec["huggingface"])
    proto = weight_names.sentencepiece(tok)
    vocab, scores = {}, {}
    for token, piece in enumerate(proto.pieces):
        text = piece.piece.replace("\u2581", " ")  # so a real U+2581 matches no piece, and is spelled in bytes as here
        vocab[text] = token
        if piece.type == piece.NORMAL:
            scores[text] = piece.score
    # sentencepiece joins the two neighbours that make the best piece. `merges` lists every such pair, best first.
    merges = need("transformers.convert_slow_tokenizer").generate_merges(scores, scores)
    bpe = lib.models.BPE(vocab, merges, byte_fallback=True)
    theirs = lib.Tokenizer(bpe)
    decoders = [lib.decoders.ByteFallback(), lib.decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        steps = lib.normalizers
        theirs.normalizer = steps.Sequence([steps.Replace("\u2581", " "), steps.Prepend(" ")])
        decoders.append(lib.decoders.Strip(" ", left=1))
    theirs.decoder = lib.decoders.Sequence(decoders)
    theirs.add_special_tokens(sorted(tok.special_tokens, key=tok.__getitem__))
    if not chat:  # a chat's template writes the start itself, and there must never be two
        start = [("<|endoftext|>", tok["<|endoftext|>"])]
        theirs.post_processor = lib.processors.TemplateProcessing("<|endoftext|> $A", special_tokens=start)
    return theirs


def _describe(folder: Path, config: Any, cfg: Config, tok: Tokenizer, chat: bool) -> None:
    """Write the model's settings and the tokenizer, so that transformers 4 reads them too.

    llama.cpp's converter runs on that version. From `save_pretrained` alone it would find a class of tokenizer that it
    lacks, and would silently take the default for RoPE's settings.
    """
    start, end = weight_names.start_and_end(tok, chat)
    of_tokenizer = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": start,
        "eos_token": end,
        "pad_token": start,
        "model_max_length": cfg.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "chat_template": weight_names.chat_template(tok) if chat else None,
    }
    texts = {"tokenizer": _tokenizer(tok, chat).to_str()}
    texts["tokenizer_config"] = json.dumps(of_tokenizer, indent=2)
    of_model = config.to_diff_dict() | weight_names.settings(cfg)
    texts["config"] = json.dumps(of_model, indent=2)
    for name, text in texts.items():
        (folder / f"{name}.json").write_text(text, encoding="utf-8")


@torch.no_grad()
def _check(theirs: Any, model: GPT, tok: Tokenizer, content: dict[str, Any]) -> None:
    """Refuse the export unless transformers finds the same ids and the same logits."""
    with tempfile.TemporaryDirectory() as folder:
        _describe(Path(folder), theirs.config, model.config, tok, content["chat"])
        their_tok = need("transformers").AutoTokenizer.from_pretrained(folder)
    mistake = "transformers would give other ids than Tokenizer.%s does. If you edited that, undo it"
    text = hub.PROBE + b"".join(tok.token_bytes).decode(errors="ignore")  # and then the whole vocabulary
    ids = their_tok.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    if ids != tok.encode(text):
        raise UserError(mistake % "encode")
    if content["chat"]:
        turns = [{"role": role, "content": hub.PROBE} for role in ("user", "assistant", "user")]
        prompt = their_tok.apply_chat_template(turns, add_generation_prompt=True, tokenizer_kwargs={"verbose": False})
        if prompt["input_ids"] != tok.render(turns, prompt=True)[0]:
            raise UserError(mistake % "render")

    name = type(theirs).__name__
    length = model.config.context
    if tok.imported:  # its context may be 128,000 tokens, and checking all of those would take hours
        trained_on = content.get("args", {}).get("context") or 0
        length = min(length, max(2048, trained_on))
    note(f"comparing the logits with those of transformers' {name}, on {length:,} tokens")
    rng = torch.Generator().manual_seed(0)
    x = torch.randint(len(tok), (1, length), generator=rng)
    wanted = theirs(x, use_cache=False).logits
    logits, _ = model(x)
    gaps = logits.sub_(wanted).abs_().amax(-1)  # at each position
    is_same = gaps <= wanted.std() / 200  # rounding gives a twentieth of that
    if not is_same.all():
        raise UserError(
            f"this model is not a {name}: its logits differ by up to {gaps.max():.2g}, "
            f"from token {is_same.int().argmin() + 1} of {length} on.\n"
            "No other runtime has your changes to model.py. Undo them and train again, or run it with sample.py."
        )


def converted(model: GPT, tok: Tokenizer, content: dict[str, Any]) -> Any:
    """The checkpoint as transformers' own model."""
    transformers = need("transformers")
    start, end = weight_names.start_and_end(tok, content["chat"])
    settings = weight_names.settings(model.config)
    config = transformers.AutoConfig.for_model(**settings, bos_token_id=tok[start], eos_token_id=tok[end])
    weights, left_out = weight_names.weights(model)
    if left_out:  # such as a head that is only for training
        note(f"leaving out the weights that no other runtime has: {', '.join(left_out)}")
    their_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    theirs = their_class.from_pretrained(None, config=config, state_dict=weights, ignore_mismatched_sizes=True)
    stops = dict.fromkeys([tok[end], *tok.special_tokens.values()])  # as in sample.py, any special token ends a text
    theirs.generation_config.update(eos_token_id=list(stops), pad_token_id=tok[start])
    _check(theirs, model, tok, content)
    return theirs


@torch.no_grad()
def _adapted(model: GPT, tok: Tokenizer, content: dict[str, Any], base: str) -> Any:
    """The published model `base`, with the checkpoint's adapters as peft's own.

    Their q, k and v are three layers, and ours are one. So each of theirs gets all of A, and its own rows of B.
    """
    adapters = content.get("adapters")
    if not adapters:
        raise UserError("only extras.lora, or DPO or RL with --rank, leaves adapters: export this without --adapter")
    peft, run = need("peft"), content["args"]
    alpha = run.get("alpha", lora.Settings.alpha)
    config = peft.LoraConfig(r=run["rank"], lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    hub.folder(base)  # downloads its safetensors, or says why not
    load = need("transformers").AutoModelForCausalLM.from_pretrained
    remedy = "Name the model that the LoRA run began from. If that was trained further, export without --adapter."
    with blaming(f"{base} with these adapters is not this model", remedy):
        published = load(base, dtype="float32", use_safetensors=True, trust_remote_code=False)
        theirs = peft.get_peft_model(published, config).eval()  # this puts new adapters into `published`
        for layer in {name.partition(".adapter.")[0] for name in adapters}:
            A, B = adapters[f"{layer}.adapter.A"], adapters[f"{layer}.adapter.B"]
            parts, _ = weight_names.weights(model, {f"{layer}.weight": B})
            for name, rows in parts.items():
                their_layer = published.get_submodule(name.removesuffix(".weight"))
                their_layer.lora_A.default.weight.copy_(A)
                their_layer.lora_B.default.weight.copy_(rows)

        theirs.merge_adapter()  # as ours are. Logits alone might miss a change, such as to a rare token's embedding
        weights, _ = weight_names.weights(model)
        for name, weight in weights.items():
            if not weight.allclose(published.get_parameter(name), atol=1e-6):
                raise UserError(f"{name} has changed outside the adapters")
        theirs.unmerge_adapter()
    _check(published, model, tok, content)
    return theirs


def read_inputs(parser: flags.Parser, argv: Sequence[str] | None) -> tuple[Namespace, GPT, Tokenizer, dict]:
    """The flags that both exports have, and the checkpoint that they name."""
    parser.add_argument("ckpt", metavar="CKPT")
    parser.add_argument("--out", required=True, type=Path, help="where to write; nothing is overwritten")
    parser.add_argument("--data", default="data", metavar="DIR", help="has the tokenizer, if the checkpoint does not")
    args = parser.parse_args(argv)
    weight_names.check_new(args.out)
    model, tok, content = checkpoint.load(args.ckpt, args.data)
    cfg = model.config
    if cfg.kind != "gpt":
        raise UserError(f"{args.ckpt} is a {type(model).__name__}, and only the GPT of model.py can be exported")
    if weight_names.family(cfg) == "llama" and cfg.width % cfg.heads:
        raise UserError("transformers' Llama needs heads that divide the width, and this model's do not")
    need("transformers").logging.disable_progress_bar()
    return args, model.eval(), tok, {"chat": False} | content


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("--adapter", metavar="BASE", help="save only the adapters, for this hub name or folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="(float32)")
    args, model, tok, content = read_inputs(parser, argv)
    chat = content["chat"]
    is_ours = content.get("from_scratch", not tok.imported)
    origin = "It started at random." if is_ours else "It derives from an imported model, whose licence applies."
    if args.adapter:
        theirs = _adapted(model, tok, content, args.adapter)
        origin += f" Here are only its LoRA adapters, for {args.adapter}. To load them, install peft."
    else:
        theirs = converted(model, tok, content)
    card = _CARD.format(
        kind="chat" if chat else "base",
        name=type(theirs).__name__,
        params=theirs.num_parameters(),
        cfg=model.config,
        origin=origin,
        prompt='[{"role": "user", "content": "Hello!"}]' if chat else '"The"',
    )
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".flatgpt-", dir=args.out.parent) as name:  # all of it, or none
        partial = Path(name)
        (partial / "README.md").write_text(card, encoding="utf-8")  # peft adds the base model's name to it
        with blaming(f"{args.out} cannot be written"):
            theirs.to(getattr(torch, args.dtype)).save_pretrained(partial)
        _describe(partial, theirs.config, model.config, tok, chat)
        if args.adapter:  # with this file, transformers would look here for the base model's weights
            (partial / "config.json").unlink()
        mode = (partial / "README.md").stat().st_mode  # safetensors lets only its owner read the weights
        args.out.mkdir(exist_ok=True)
        for path in partial.iterdir():
            path.chmod(mode)
            path.rename(args.out / path.name)
    note(f"saved {args.out}: its README.md shows how to load it")


if __name__ == "__main__":
    run_script(main)
