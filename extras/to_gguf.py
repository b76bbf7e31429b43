"""One of our checkpoints, as a GGUF file for llama.cpp and Ollama.

    python -m extras.to_gguf runs/chat/ckpt_final.pt --out runs/model.gguf --dtype q8_0
    llama-server -m runs/model.gguf
    ollama create mine -f runs/model.Modelfile

A GGUF file is the weights and a list of settings, among them the vocabulary and the chat template. llama.cpp has its
own code for a fixed list of models and tokenizers, so the file can only say which of those it is.
Ollama also wants a Modelfile, which names the GGUF file and has the chat template in Go's language.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from extras import to_hf, weight_names
from model import Config
from support import UserError, files, flags
from support.console import blaming, need, note, run_script
from tokenizer import Tokenizer

_TYPES = {"float32": "F32", "float16": "F16", "q8_0": "Q8_0"}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PRE_TOKENIZERS = {  # how an imported tokenizer cuts text before it merges, and llama.cpp's name for that
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}",): "qwen2",
    (_WORDS % r"\p{N}{1,3}",): "llama-bpe",
}
# Before 0.30, Ollama gives every Qwen3 Qwen's own tokenizer, whatever the file says, and it cannot read the file's chat
# template. It ignores REQUIRES in a local Modelfile, but it refuses a parameter that it does not know.
_NEW_OLLAMA = """# Ollama before 0.30 would answer wrongly. It stops at the next line, which changes nothing else.
PARAMETER draft_num_predict 0
"""


def _own_vocabulary(writer: Any, tok: Tokenizer) -> list[tuple[str, int]]:
    """Say how the tokenizer works, and return each token's text and type."""
    proto = weight_names.sentencepiece(tok)
    writer.add_tokenizer_model("llama")
    writer.add_unk_token_id(proto.trainer_spec.unk_id)
    writer.add_add_space_prefix(proto.normalizer_spec.add_dummy_prefix)
    while len(proto.pieces) < len(tok):
        proto.pieces.add()
    for name, token in tok.special_tokens.items():
        piece = proto.pieces[token]
        piece.piece, piece.type = name, piece.CONTROL
    writer.add_token_scores([piece.score for piece in proto.pieces])
    return [(piece.piece, piece.type) for piece in proto.pieces]  # sentencepiece and GGUF number the types alike


def _pre_tokenizer(theirs: dict[str, Any]) -> str:
    whole = theirs["pre_tokenizer"] or {}
    is_plain = theirs["normalizer"] in (None, {"type": "NFC"})
    names = []
    for step in whole.get("pretokenizers", [whole]):
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            is_plain = False
        if step.get("use_regex", True):
            pattern = step.get("pattern", {}).get("Regex")
            names.append(pattern or step.get("type"))
    name = _PRE_TOKENIZERS.get(tuple(names))
    if not (name and is_plain and theirs["model"]["type"] == "BPE"):
        raise UserError("llama.cpp cannot be told this tokenizer exactly: only GPT-2's, SmolLM's, Qwen's or Llama 3's")
    return name


def _imported_vocabulary(writer: Any, tok: Tokenizer) -> list[tuple[str, int]]:
    theirs = json.loads(tok.spec["huggingface"])
    kinds = need("gguf").TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(theirs))
    bpe = theirs["model"]
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    tokens = [(f"[unused {i}]", kinds.UNUSED) for i in range(len(tok))]
    for text, token in bpe["vocab"].items():
        tokens[token] = text, kinds.NORMAL
    for added in theirs["added_tokens"]:
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    return tokens


def _describe(writer: Any, cfg: Config, tok: Tokenizer, chat: bool) -> None:
    writer.add_name("flatgpt")
    writer.add_context_length(cfg.context)
    writer.add_block_count(cfg.depth)
    writer.add_embedding_length(cfg.width)
    writer.add_feed_forward_length(cfg.ffn_width)
    writer.add_head_count(cfg.heads)
    writer.add_head_count_kv(cfg.kv_heads)
    writer.add_key_length(cfg.head_size)
    writer.add_value_length(cfg.head_size)
    writer.add_rope_dimension_count(cfg.head_size)
    writer.add_rope_freq_base(cfg.rope_base)
    writer.add_layer_norm_rms_eps(cfg.norm_eps)

    tokens = _imported_vocabulary(writer, tok) if tok.imported else _own_vocabulary(writer, tok)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([int(kind) for _, kind in tokens])
    start, end = weight_names.start_and_end(tok, chat)
    text_start = tok.spec.get("text_start", start)  # an imported model may put another token before a text, or none
    writer.add_bos_token_id(tok[text_start or start])
    writer.add_add_bos_token(bool(text_start) and not chat)  # a chat's template writes the start itself
    writer.add_eos_token_id(tok[end])
    if chat:
        writer.add_chat_template(weight_names.chat_template(tok))


def _add_weights(writer: Any, theirs: Any, cfg: Config, dtype: str) -> None:
    """`theirs` is the model in transformers, for whose weights the gguf library knows llama.cpp's names."""
    gguf = need("gguf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, cfg.depth)
    half = cfg.head_size // 2
    if cfg.rope_scaling:  # llama.cpp takes it as what each frequency is divided by
        frequencies = cfg.rope_base ** (-torch.arange(half) / half)
        divisors = frequencies / theirs.model.rotary_emb.inv_freq
        writer.add_tensor("rope_freqs.weight", divisors.numpy())
    for name, weight in theirs.named_parameters():
        if writer.arch == "llama" and re.search("[qk]_proj", name):
            # We turn channel i with channel i + D/2. llama.cpp's Llama turns neighbours, so interleave the halves.
            halves = weight.reshape(-1, 2, half, cfg.width)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        kind = _TYPES[dtype] if weight.ndim == 2 else "F32"
        if kind != "F32" and weight.abs().max() > 65_504:
            raise UserError(f"{name} has values too large for {dtype}: pass --dtype float32")
        if kind == "Q8_0" and weight.size(1) % 32:
            note(f"{name} stays in float16: Q8_0 takes rows in blocks of 32, and this has {weight.size(1)}")
            kind = "F16"
        stored = gguf.GGMLQuantizationType[kind]
        values = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), values, raw_dtype=stored)
    file_type = "ALL_F32" if dtype == "float32" else f"MOSTLY_{_TYPES[dtype]}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _go_template(form: dict[str, Any]) -> str:
    """`Tokenizer.render` as Ollama takes it."""

    def say(text: str) -> str:
        """Go's escapes stand for bytes. A Modelfile would lose a character that cannot be printed."""
        escaped = text.encode().decode("latin-1").encode("unicode_escape").decode()
        return '{{ "' + escaped.replace('"', r"\"") + '" }}'

    roles = form["roles"]
    template = say(form["start"])
    if form["system"]:
        opening, closing = roles["system"]
        template += '{{ if ne (index .Messages 0).Role "system" }}'
        template += say(opening + form["system"] + closing) + "{{ end }}"
    template += "{{ range .Messages }}"
    for role, (opening, closing) in roles.items():
        template += '{{ if eq .Role "' + role + '" }}'
        template += say(opening) + "{{ .Content }}" + say(closing) + "{{ end }}"
    return template + "{{ end }}" + say(roles["assistant"][0])


def _modelfile(name: str, cfg: Config, tok: Tokenizer, chat: bool) -> str:
    text = f'FROM "./{name}"\nPARAMETER repeat_penalty 1\n'
    # Llama 3's and Qwen3's templates trim a turn or treat it by its place. Those are left to the GGUF file's Jinja.
    is_simple = tok.spec["flatgpt_tokenizer"] == 1
    if chat and is_simple:
        text += f'TEMPLATE """{_go_template(tok.spec["chat"])}"""\n'
    if cfg.qk_norm or not is_simple:
        text += _NEW_OLLAMA
    return text


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("--dtype", type=str.lower, default="float32", choices=_TYPES, help="(float32)")
    args, model, tok, content = to_hf.read_inputs(parser, argv)
    cfg, chat = model.config, content["chat"]
    family = weight_names.family(cfg)
    if cfg.rope_scaling and family != "llama":
        raise UserError(f"llama.cpp has Llama 3.1's RoPE scaling only for a Llama, and this model is a {family}")
    if family == "qwen2" and cfg.heads * cfg.head_size != cfg.width:
        raise UserError("llama.cpp's Qwen2 needs heads whose sizes add up to the width, and this model's do not")
    modelfile = args.out.with_suffix(".Modelfile")
    for_ollama = _modelfile(args.out.name, cfg, tok, chat)
    if modelfile.exists() and modelfile.read_bytes() != for_ollama.encode():
        weight_names.check_new(modelfile)

    writer = need("gguf").GGUFWriter(None, family)
    _describe(writer, cfg, tok, chat)
    theirs = to_hf.converted(model, tok, content)  # llama.cpp implements the same models as transformers
    _add_weights(writer, theirs, cfg, args.dtype)
    with files.replacing(args.out) as file, contextlib.closing(writer):  # all of it, or none
        writer.write_header_to_file(Path(file.name))
        writer.write_kv_data_to_file()
        with blaming(f"{args.out} cannot be written", "Is the disk full?"):  # NumPy gives only a count of bytes
            writer.write_tensors_to_file()
    modelfile.write_bytes(for_ollama.encode())
    version = " 0.30 or later" if _NEW_OLLAMA in for_ollama else ""
    note(f"saved {args.out} for llama.cpp's llama-server -m, and {modelfile} for `ollama create -f` in Ollama{version}")


if __name__ == "__main__":
    run_script(main)
