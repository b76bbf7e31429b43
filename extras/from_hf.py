"""A pretrained Llama, Qwen2.5, Qwen3 or GPT-2 from Hugging Face, as one of our checkpoints.

    python -m extras.from_hf HuggingFaceTB/SmolLM2-135M-Instruct --out runs/smol.pt
    python sft.py --base runs/smol.pt --chats my_chats.csv

model.py is the same transformer, as extras/gpt2.py is for GPT-2, so the weights need only our names. The tokenizer
comes along as it is. The chat format is a Jinja program there and plain data here: we run it on a few probes, and read
off what surrounds each turn.
Qwen3 is probed in its non-thinking mode, and Llama 3.2's system text keeps the date of the day of the import.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from extras import gpt2, weight_names
from model import GPT, Config
from support import UserError, checkpoint, flags, hub
from support.console import blaming, command, need, note, run_script
from tokenizer import EARLIER_REPLY, FIRST_SYSTEM, Chat, Tokenizer

# Conversations on which our ids must be their template's. The second shows whether it trims the turns.
_TURNS = [
    ("system", "Be brief."),
    ("user", hub.PROBE.strip()),
    ("assistant", "Yes.\nNo?"),
    ("user", "hi"),
    ("assistant", "Hello!"),
]
_PADDED = [("system", " a\n"), ("user", "\n hi "), ("assistant", " b\n"), ("user", "c ")]
_GPT2 = {  # what extras/gpt2.py computes
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_NOT_LEARNED = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # older files hold RoPE's angles, or the mask


def _refuse(obstacles: dict[str, Any]) -> None:
    for name, is_there in obstacles.items():
        if is_there:
            raise UserError(f"this model has {name}, which flatgpt cannot represent exactly")


def _config(folder: Path) -> Any:
    """Our Config, unless the model has something that ours does not."""
    raw = hub.config(folder)
    family = raw.get("model_type")
    if family not in ("llama", "qwen2", "qwen3", "gpt2"):
        raise UserError(f"model_type is {family!r}: only llama, qwen2, qwen3 and gpt2 can be imported")
    _refuse({name: raw.get(name) for name in ("attention_bias", "mlp_bias", "quantization_config", "auto_map")})
    with blaming(f"transformers refuses {folder / 'config.json'}"):
        parsed = need("transformers").AutoConfig.for_model(**raw)  # fills in the defaults, and reads older spellings
    theirs = parsed.to_dict()
    if family == "gpt2":
        _refuse({f"{name} {theirs[name]}": theirs[name] != _GPT2[name] for name in _GPT2})
        return gpt2.Config(parsed.vocab_size, parsed.n_positions, parsed.n_layer, parsed.n_embd, parsed.n_head)

    rope = theirs["rope_parameters"]
    obstacles = {
        f"hidden_act {parsed.hidden_act}": parsed.hidden_act not in ("silu", "swish"),
        f"rope_scaling ({rope['rope_type']})": rope["rope_type"] not in ("default", "llama3"),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        "sliding_window": "sliding_attention" in str(theirs.get("layer_types")),
    }
    _refuse(obstacles)
    sizes = {ours: theirs[name] for ours, name in weight_names.SIZES.items() if name in theirs}
    if rope["rope_type"] == "llama3":
        sizes["rope_scaling"] = [rope[name] for name in weight_names.ROPE_SCALING]
        if not rope["low_freq_factor"] < rope["high_freq_factor"]:
            raise UserError("this model's rope_scaling has a low_freq_factor that is not below its high_freq_factor")
    sizes["rope_base"] = float(rope["rope_theta"])
    return Config(**sizes, qk_norm=family == "qwen3", qkv_bias=family == "qwen2")


def _model(folder: Path, config: Config) -> GPT:
    model = checkpoint.new_model(config)
    theirs = {name.removeprefix("transformer."): weight for name, weight in hub.weights(folder).items()}  # GPT-2's
    ours, new = weight_names.weights(model)
    for name, weight in ours.items():
        if name not in theirs or theirs[name].shape != weight.shape:
            raise UserError(
                f"{folder} has no {name} of the shape {tuple(weight.shape)}, which its config.json asks for"
            )
        weight.copy_(theirs.pop(name))
    for name, weight in theirs.items():
        is_copy = name == "lm_head.weight" and weight.float().equal(model.embed.weight)  # a tied table, saved twice
        if not is_copy and not name.endswith(_NOT_LEARNED):
            raise UserError(f"this model has the weight {name}, which flatgpt has no place for")
    if new:
        note(f"only your model.py has these weights, so they are untrained: {', '.join(new)}")
    return model


def _apply(theirs: Any, chat: Chat, prompt: bool, **options: Any) -> Any:
    """Run their template. One that has no thinking mode ignores that switch."""
    return theirs.apply_chat_template(chat, add_generation_prompt=prompt, enable_thinking=False, **options)


def _gaps(theirs: Any, *roles: str, prompt: bool = False) -> list[str]:
    """What the template writes around turns whose text is a lone sign that no template uses."""
    chat = [{"role": role, "content": "\ue000"} for role in roles]
    return _apply(theirs, chat, prompt, tokenize=False).split("\ue000")


def _chat_format(theirs: Any) -> dict[str, Any]:
    """Their template as plain data: the start, the default system text, and what opens and closes each role's turn."""
    alone, closing = _gaps(theirs, "user")

    def opening(*roles: str, prompt: bool = False) -> str:
        """What opens the last of these turns, or with `prompt` the reply to it."""
        gaps = _gaps(theirs, *roles, prompt=prompt)
        return gaps[-1 if prompt else -2].removeprefix(closing)

    user = opening("user", "assistant", "user")
    reply = opening("user", prompt=True)
    system = user.replace("user", "system")
    before_system = _gaps(theirs, "system", "user")[0]
    start = before_system[: before_system.rfind(system)]
    first_system = before_system.removeprefix(start)
    earlier_reply = _gaps(theirs, "user", "assistant", "user")[1].removeprefix(closing)
    openings = {"system": system, "user": user, "assistant": reply, "tool": system}
    if first_system != system:
        openings[FIRST_SYSTEM] = first_system
    if earlier_reply != reply:
        openings[EARLIER_REPLY] = earlier_reply
    roles = {role: [text, closing] for role, text in openings.items()}
    with contextlib.suppress(ValueError, need("jinja2").TemplateError):  # it may know no tools
        _, _, before, after = _gaps(theirs, "user", "assistant", "tool")
        roles["tool"] = [before.removeprefix(closing), after]
    system_turn = alone.removeprefix(start).removesuffix(user)
    default = system_turn.removeprefix(first_system).removesuffix(closing)
    return {"start": start, "system": default, "roles": roles}


def _same_ids(tok: Tokenizer, theirs: Any, turns: Sequence[tuple[str, str]]) -> bool:
    """As a prompt if the last turn is the user's. After a last reply, only the ids that are learned from count."""
    chat = [{"role": role, "content": text} for role, text in turns]
    prompt = chat[-1]["role"] == "user"
    wanted = _apply(theirs, chat, prompt)["input_ids"]
    ids, mask = tok.render(chat, prompt)
    end = None if prompt else len(mask) - mask[::-1].index(1)
    return ids[:end] == wanted[:end]


def _adopt_chat_format(tok: Tokenizer, theirs: Any) -> None:
    """Put their format in the tokenizer's spec, and check that it gives their ids."""
    spec = tok.spec
    spec["chat"] = _chat_format(theirs)
    if weight_names.end_of_reply(tok) not in tok.special_tokens:
        raise UserError("it puts text between a reply and the token that ends it")
    for length in range(2, 6):
        with_system, without = _TURNS[:length], _TURNS[1:length]
        if not (_same_ids(tok, theirs, with_system) and _same_ids(tok, theirs, without)):
            raise UserError("its ids differ")
    if not _same_ids(tok, theirs, _PADDED):
        spec["trims"] = True
        if not _same_ids(tok, theirs, _PADDED):
            del spec["trims"]
            note("this chat template changes the spaces around some turns, and flatgpt keeps them")
    if "trims" in spec or {FIRST_SYSTEM, EARLIER_REPLY} & set(spec["chat"]["roles"]):
        spec["flatgpt_tokenizer"] = 2  # an earlier release would overlook these, so it must refuse the file


def _is_chat(folder: Path, tok: Tokenizer) -> bool:
    """Whether the model was tuned to chat. If so, the tokenizer gets its chat format."""
    theirs, stops = hub.published_tokenizer(folder)
    if not theirs.chat_template:
        return False
    remedy = "To import it as a base model, remove the template from a copy of its folder."
    with blaming("the chat_template is more than fixed text around each turn, and cannot be kept", remedy):
        # Qwen's base models come with a template too, but they have never learned the token that ends its replies.
        after_reply = _gaps(theirs, "user", "assistant")[-1].lstrip()
        is_chat = after_reply.startswith(tuple(stops))
        if is_chat:
            _adopt_chat_format(tok, theirs)
        else:
            note(
                f"this is a base model: its chat template ends a reply with {after_reply!r}, but its eos_token_id "
                f"names {', '.join(stops)}. If it was tuned to chat, correct that in generation_config.json"
            )
    return is_chat


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the checkpoint to write")
    args = parser.parse_args(argv)
    weight_names.check_new(args.out)
    need("transformers")
    folder = hub.folder(args.model, with_weights=False)  # refuse what cannot be imported before the long download
    config = _config(folder)
    tok = hub.tokenizer(folder, config.vocab)
    chat = _is_chat(folder, tok)
    model = _model(hub.folder(args.model), config)
    checkpoint.save(args.out, config, model.state_dict(), tok, 0, chat=chat, witness=checkpoint.witness(model))
    note(f"saved {args.out}: {model.num_params():,} parameters. Next:\n  {command('sample', '--ckpt', args.out)}")


if __name__ == "__main__":
    run_script(main)
