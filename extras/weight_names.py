"""What our sizes, weights and chat format are called elsewhere. The import and both exports share it."""

import base64
import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from model import GPT, Config
from support import UserError
from support.console import need
from support.readers.messages import ROLES
from tokenizer import EARLIER_REPLY, FIRST_SYSTEM, Tokenizer

SIZES = {  # Config's name: transformers' name
    "vocab": "vocab_size",
    "context": "max_position_embeddings",
    "depth": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tied": "tie_word_embeddings",
}
ROPE_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")  # in our order
_MODULES = {  # ours: transformers'
    "embed": "model.embed_tokens",
    "norm": "model.norm",
    "unembed": "lm_head",
    "attn_norm": "input_layernorm",
    "attn.out": "self_attn.o_proj",
    "attn.q_norm": "self_attn.q_norm",
    "attn.k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn.gate": "mlp.gate_proj",
    "ffn.up": "mlp.up_proj",
    "ffn.down": "mlp.down_proj",
}
_GPT2_PARTS = {  # ours: transformers', for each part of a weight's name
    "embed": "wte",
    "position_embed": "wpe",
    "blocks": "h",
    "attn_norm": "ln_1",
    "qkv": "c_attn",
    "out": "c_proj",
    "ffn_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "norm": "ln_f",
}
# A message's text, as the chat reader writes it: each content part, then each tool call, on a line of its own.
_SET_TEXT = r"""
{% set turn = namespace(text='') %}
{% if message['content'] is string %}
    {% set turn.text = message['content'] %}
{% elif message['content'] %}
    {% for part in message['content'] %}
        {% if part['text'] is not string %}{{ raise_exception('this model reads only text') }}{% endif %}
        {% set turn.text = turn.text + ('' if loop.first else '\n') + part['text'] %}
    {% endfor %}
{% endif %}
{% for outer in message['tool_calls'] or [] %}
    {% set call = outer['function'] or outer %}
    {% set given = call['arguments'] or {} %}
    {% set line = '{"name": ' + (call['name'] | tojson) + ', "arguments": ' %}
    {% set line = line + (given if given is string else (given | tojson)) + '}' %}
    {% set turn.text = turn.text + ('\n' if turn.text else '') + line %}
{% endfor %}
"""


def family(cfg: Config) -> str:
    """Which of transformers' models this one is. Qwen2.5 is a qwen2."""
    if cfg.qk_norm and cfg.qkv_bias:
        raise UserError("no other runtime has both QK-norm and q, k and v biases, so this model cannot be exported")
    if cfg.qk_norm:
        return "qwen3"
    return "qwen2" if cfg.qkv_bias else "llama"


def settings(cfg: Config) -> dict[str, Any]:
    """A Config as the published models' config.json spells it, which transformers 4 and 5 both read."""
    found = {theirs: getattr(cfg, ours) for ours, theirs in SIZES.items()}
    if cfg.rope_scaling:
        found["rope_scaling"] = dict(zip(ROPE_SCALING, cfg.rope_scaling, strict=True), rope_type="llama3")
    return found | {"model_type": family(cfg), "rope_theta": cfg.rope_base}


def weights(model: GPT, only: dict[str, Tensor] | None = None) -> tuple[dict[str, Tensor], list[str]]:
    """The weights under transformers' names, and the names of those that only a fork has.

    The tensors are views: writing to them changes the model. `only` has tensors to name in place of the model's own.
    """
    found, others = {}, []
    for name, weight in (only or model.state_dict()).items():
        if model.config.kind == "gpt2":  # its blocks store their matrices transposed
            parts = [_GPT2_PARTS.get(part, part) for part in name.split(".")]
            found[".".join(parts)] = weight.t() if parts[0] == "h" else weight
            continue
        path, _, kind = name.rpartition(".")
        module, layer = path, ""
        if module.startswith("blocks."):
            number, _, module = module.removeprefix("blocks.").partition(".")
            layer = f"model.layers.{number}."
        if module == "attn.qkv" and (kind == "weight" or model.config.qkv_bias):
            qkv = weight.split(model.get_submodule(path).sizes)
            for letter, rows in zip("qkv", qkv, strict=True):
                found[f"{layer}self_attn.{letter}_proj.{kind}"] = rows
        elif module in _MODULES and kind == "weight":
            found[f"{layer}{_MODULES[module]}.weight"] = weight
        else:
            others.append(name)
    return found, others


def check_new(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists, and nothing is overwritten: remove it, or choose another --out")


def sentencepiece(tok: Tokenizer) -> Any:
    """The parsed sentencepiece model, if other runtimes can do what it does."""
    need("google.protobuf", "protobuf")
    parse = need("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString
    proto = parse(base64.b64decode(tok.spec["sentencepiece"]))
    normalizer, trainer = proto.normalizer_spec, proto.trainer_spec
    defined = {p.piece for p in proto.pieces if p.type in (p.USER_DEFINED, p.UNUSED)}
    obstacles = {
        "normalises text": normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces,
        "has no byte fallback": not trainer.byte_fallback,
        "is a unigram or a word model (train with --tokenizer bpe)": trainer.model_type
        not in (trainer.BPE, trainer.CHAR),
        "puts spaces after words": trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces,
        "has user-defined pieces": not defined.issubset(tok.special_tokens),
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise UserError(f"this tokenizer cannot be exported exactly: it {obstacle}")
    return proto


def end_of_reply(tok: Tokenizer) -> str:
    """The token that a chat model writes when it has finished."""
    _, closing = tok.spec["chat"]["roles"]["assistant"]
    return tok.decode(tok.encode(closing, allow_special=True)[:1])


def start_and_end(tok: Tokenizer, chat: bool) -> tuple[str, str]:
    """What other runtimes call the BOS and EOS tokens."""
    start = tok.decode([tok["<|endoftext|>"]])
    return start, end_of_reply(tok) if chat else start


def chat_template(tok: Tokenizer) -> str:
    """The chat reader and `Tokenizer.render` in Jinja, the language in which other runtimes take a chat format."""
    form = tok.spec["chat"]
    roles = form["roles"]
    system, text = form["system"], "{{ turn.text }}"
    if tok.spec.get("trims"):
        system, text = system.strip(), "{{ turn.text | trim }}"

    def say(text: str) -> str:
        return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"

    template = say(form["start"])
    if form["system"] or FIRST_SYSTEM in roles:
        opening, closing = roles.get(FIRST_SYSTEM, roles["system"])
        template += f"{{% if messages[0]['role'] not in {list(ROLES['system'])} %}}"
        template += say(opening + system + closing) + "{% endif %}"
    template += "{% for message in messages %}" + re.sub("\n *", "", _SET_TEXT)
    by_place = {FIRST_SYSTEM: ("system", " and loop.first"), EARLIER_REPLY: ("assistant", " and not loop.last")}
    keyword = "if"
    for name in sorted(roles, key=lambda name: name not in by_place):  # the narrower cases first
        role, place = by_place.get(name, (name, ""))
        opening, closing = roles[name]
        template += f"{{% {keyword} message['role'] in {list(ROLES.get(role, [role]))}{place} %}}"
        template += say(opening) + text + say(closing)
        keyword = "elif"
    template += "{% else %}{{ raise_exception('unknown role: ' + message['role']) }}{% endif %}{% endfor %}"
    return template + "{% if add_generation_prompt %}" + say(roles["assistant"][0]) + "{% endif %}"
