"""Qwen3, Qwen2.5 and Llama 3.2, as tiny random models of transformers' classes.

Each has a tokenizer that is built as the real one is, and a template that writes what the published one does when
there are no tools to call.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    AWKWARD,
    CORPUS,
    ROOT,
    assert_same_ids,
    assert_same_probabilities,
    awkward_texts,
    chat,
    exported,
    ids,
    imported,
    save,
    served,
    weights,
    write_chats,
)

import sample
import sft
import train
from extras import lora, to_gguf, to_hf
from support import UserError, checkpoint, int8

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
THINK = "<think>\n\n</think>\n\n"
QWEN_TURNS = (
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response><|im_end|>\n"
    "{% else %}<|im_start|>{{ m.role }}\nLAST{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nPROMPT{% endif %}"
)
LAST_REPLY = "{% if loop.last and m.role == 'assistant' %}" + THINK + "{% endif %}"
TEMPLATES = {
    "Qwen3": QWEN_TURNS.replace("LAST", LAST_REPLY).replace(
        "PROMPT", "{% if enable_thinking is false %}" + THINK + "{% endif %}"
    ),
    "Qwen2": "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n{% endif %}"
    + QWEN_TURNS.replace("LAST", "").replace("PROMPT", ""),
    "Llama": "{% set given = messages[0].role == 'system' %}{{ bos_token }}"
    "<|start_header_id|>system<|end_header_id|>\n\nCutting Knowledge Date: December 2023\n"
    "Today Date: {{ strftime_now('%d %b %Y') }}\n\n{{ messages[0].content | trim if given else '' }}<|eot_id|>"
    "{% for m in messages[given | int :] %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}"
    "<|end_header_id|>\n\n{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
}
# With heads of 16, this leaves some frequencies alone, slows some fully, and blends two.
SCALING = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "Qwen3": {"head_dim": 16},
    "Qwen2": {},
    "Llama": {"head_dim": 16, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **SCALING}},
}
families = pytest.mark.parametrize("family", list(CONFIGS))


def their_tokenizer(family, template=None):
    import tokenizers
    import transformers
    from tokenizers import pre_tokenizers

    llama = family == "Llama"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=llama))
    words = pre_tokenizers.Split(tokenizers.Regex(WORDS % (r"\p{N}{1,3}" if llama else r"\p{N}")), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=370, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*CORPUS, "a\n\nb 2023 " * 99], trainer)
    if llama:
        names = ["begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id"]
        backend.add_special_tokens([f"<|{name}|>" for name in names])
        ends = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
        start = [(ends["bos_token"], backend.token_to_id(ends["bos_token"]))]
        backend.post_processor = tokenizers.processors.TemplateProcessing("<|begin_of_text|> $A", special_tokens=start)
    else:
        backend.normalizer, ends = tokenizers.normalizers.NFC(), {"eos_token": "<|im_end|>"}
        backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        backend.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in ("<think>", "</think>")])
    template = template or TEMPLATES[family]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **ends)


def their_model(family, template=None):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 400, "num_key_value_heads": 2, "max_position_embeddings": 256, "tie_word_embeddings": True}
    torch.manual_seed(0)
    tok = their_tokenizer(family, template)
    config = getattr(transformers, family + "Config")(**sizes | CONFIGS[family], eos_token_id=tok.eos_token_id)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, p in model.named_parameters():
        torch.nn.init.normal_(p, mean="norm" in name, std=1.0 if "bias" in name else 0.2)
    model.save_pretrained("theirs")
    tok.save_pretrained("theirs")
    return model.eval(), tok


def conversations():
    """Each with whether it is a prompt. Qwen3's own template drops the newlines that open a last reply."""
    for text in AWKWARD:
        for system in ([], [{"role": "system", "content": text}]):
            yield [*system, *chat(text)], True
            yield [*system, *chat(text, text, text)], True
            yield [*system, *chat(text, text, text, text.lstrip("\n"))], False
    yield [*chat("a", "b"), {"role": "system", "content": "c"}, *chat("d", "e")], False
    yield [*chat("a", "b"), {"role": "tool", "content": "Rain"}], True


def document(tok, text):
    return tok.encode(tok.spec["text_start"], allow_special=True) + tok.encode(text)


def assert_same_chats(tok, their_tok, **options):
    for turns, prompt in conversations():
        wanted = their_tok.apply_chat_template(turns, add_generation_prompt=prompt, **options)["input_ids"]
        assert tok.render(turns, prompt)[0] == wanted, turns


@families
@torch.no_grad()
def test_the_same_logits_and_ids_there_and_back(family, capsys):
    theirs, their_tok = their_model(family)
    model, tok, _ = imported()
    assert "spaces" not in capsys.readouterr().err
    back, back_tok = exported()
    assert type(back) is type(theirs)
    for other in (theirs, back):
        torch.testing.assert_close(model(ids(2, 200))[0], other(ids(2, 200)).logits, atol=1e-4, rtol=1e-4)
    Path("model.pt").unlink()
    assert imported("hf")[0].config == model.config  # the export spells RoPE's settings as the published files do
    for text in awkward_texts(20, ["2023"]):
        assert document(tok, text) == their_tok.encode(text) == back_tok.encode(text)
    assert_same_chats(tok, their_tok, enable_thinking=False)
    assert_same_chats(tok, back_tok)
    tokens, mask = tok.render(chat("a", "the cat", "b", "a dog"))
    learned = tok.decode(token for token, learn in zip(tokens, mask, strict=True) if learn)
    assert learned == f"the cat{their_tok.eos_token}a dog{their_tok.eos_token}"


@families
def test_the_publishers_tokenizer_file_is_the_truth(family):
    """As in SmolLM2, the file cuts at digits first, and names a class that transformers builds without that step."""
    from tokenizers import Tokenizer, pre_tokenizers

    their_model(family)
    published = Tokenizer.from_file("theirs/tokenizer.json")
    published.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    published.save("theirs/tokenizer.json")
    config = Path("theirs/tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    tok, texts = imported()[1], awkward_texts(20, ["2023", "1. a\n\n2. b", "\n\n2"])
    assert [document(tok, text) for text in texts] == [published.encode(text).ids for text in texts]
    if family == "Qwen2":  # AutoTokenizer imposes Qwen's own pre-tokenizer on this family
        with pytest.raises(UserError, match="other ids"):
            exported()
    else:
        assert exported()[1](texts)["input_ids"] == [published.encode(text).ids for text in texts]


@families
def test_a_default_system_text_is_exported(family):
    their_model(family)
    model, tok, _ = imported()
    tok.spec["chat"]["system"] = " Be an owl.\n"
    checkpoint.save(Path("model.pt"), model.config, model.state_dict(), tok, 0, chat=True)
    assert_same_chats(tok, exported()[1])
    assert "Be an owl." in tok.decode(tok.render(chat("hi"))[0])


@pytest.mark.parametrize(
    ("family", "of_tokenizer", "of_model", "is_chat"),
    [
        ("Qwen3", "<|endoftext|>", ["<|endoftext|>"], False),  # Qwen's base models
        ("Qwen2", "<|im_end|>", ["<|endoftext|>"], False),  # as they were first published
        ("Qwen2", "<|im_end|>", ["<|im_end|>", "<|endoftext|>"], True),
        ("Llama", "<|end_of_text|>", ["<|end_of_text|>", "<|eot_id|>"], True),  # Llama 3 Instruct, as first published
    ],
)
def test_a_chat_model_is_one_that_stops_where_its_template_ends_a_reply(
    family, of_tokenizer, of_model, is_chat, capsys
):
    their_tok = their_model(family)[1]
    their_tok.eos_token = of_tokenizer
    their_tok.save_pretrained("theirs")
    stops = {"eos_token_id": their_tok.convert_tokens_to_ids(of_model)}
    Path("theirs/generation_config.json").write_text(json.dumps(stops))
    _, tok, content = imported()
    assert content["chat"] == is_chat != ("base model" in capsys.readouterr().err)
    tokens, mask = tok.render(chat("a", "b"))
    assert [token for token, learn in zip(tokens, mask, strict=True) if learn][-1] in stops["eos_token_id"]
    assert is_chat or tok.decode(tokens) == "User:\na\nAssistant:\nb<|endoftext|>"


def test_a_template_that_differs_only_on_a_last_reply_is_refused():
    their_model("Qwen3", QWEN_TURNS.replace("LAST", LAST_REPLY).replace("PROMPT", ""))
    with pytest.raises(UserError, match="chat_template"):
        imported()


@pytest.mark.parametrize("family", ["Qwen2", "Llama"])
def test_the_gradients_and_the_cache_keep_the_biases_and_the_scaling(family):
    theirs, x = their_model(family)[0], ids(1, 100)
    model, expected = imported()[0], theirs(x, labels=x)
    expected.loss.backward()
    model(x[:, :-1], x[:, 1:])[1].backward()
    for kind, p in model.blocks[0].attn.qkv.named_parameters():
        parts = [theirs.get_parameter(f"model.layers.0.self_attn.{part}_proj.{kind}").grad for part in "qkv"]
        torch.testing.assert_close(p.grad, torch.cat(parts), atol=1e-5, rtol=1e-3)

    @torch.no_grad()
    def token_by_token():
        cache = model.new_cache()
        return torch.cat([model.logits(model.states(token, None, cache)) for token in x.split(1, 1)], 1)

    torch.testing.assert_close(token_by_token(), expected.logits, atol=1e-4, rtol=1e-4)
    int8.quantize(model)
    assert 0 < (token_by_token() - expected.logits).norm() < 0.05 * expected.logits.norm()


@pytest.mark.slow
@families
@pytest.mark.parametrize(
    ("stage", "flags"),
    [(sft, "--lr-embed 0.01"), (sft, "--lr-embed 0.01 --optimizer muon"), (lora, "--rank 8")],
    ids=["adamw", "muon", "lora"],
)
def test_it_learns_a_chat_that_transformers_then_gives(family, stage, flags):
    their_model(family)
    before, taught = imported()[0].state_dict(), chat("the owl", "flew on")
    common = f"--base model.pt --chats {write_chats('chats.jsonl', [taught])} --lr 0.01 --steps 60 --out runs/chat"
    stage.main([*common.split(), *flags.split(), "--device", "cpu", "--dtype", "float32"])
    model, tok = sample.load("runs/chat/ckpt_final.pt")
    assert sample.complete(model, tok, taught[:1], sample.Sampling(temperature=0)) == "flew on"
    back, back_tok = exported("runs/chat/ckpt_final.pt")
    x = back_tok.apply_chat_template(taught[:1], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert back_tok.decode(back.generate(x, max_new_tokens=9)[0, x.size(1) :]) == "flew on" + back_tok.eos_token
    if stage is lora:  # it refuses unless peft gives the same weights and logits
        to_hf.main(["runs/chat/ckpt_final.pt", "--adapter", "theirs", "--out", "peft"])
    if family == "Qwen2":
        name = "blocks.0.attn.qkv.bias"
        assert torch.equal(before[name], weights("runs/chat")[name]) == (stage is lora)


@pytest.mark.slow
def test_llamas_tokenizer_file_serves_for_more_pretraining():
    their_model("Llama")
    tok = imported()[1]
    train.main(["--init", "model.pt", "--text", "text.txt", "--steps", "2", "--device", "cpu"])
    torch.save({key: torch.load("runs/base/ckpt_final.pt")[key] for key in ("config", "model", "step")}, "bare.pt")
    model, again, _ = checkpoint.load("bare.pt")
    assert again.render(chat(" a ", "b")) == tok.render(chat("a", "b")) and model.config.rope_scaling[0] == 32


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"qkv_bias": True}, "both QK-norm and"),
        ({"rope_scaling": [8, 1, 4, 9]}, "only for a Llama"),
        ({"qkv_bias": True, "qk_norm": False, "head_size": 16}, "add up to the width"),
    ],
)
def test_a_mixture_that_llama_cpp_lacks_is_refused(tok, config, says):
    save(tok, **config)
    with pytest.raises(UserError, match=says):
        to_gguf.main(["model.pt", "--out", "model.gguf"])


def test_the_sample_of_format_2_opens():
    """It has all that the format added. Never regenerate it: a new format gets a new folder."""
    model, tok, _ = checkpoint.load(ROOT / "tests/formats/imported-2/model.pt")
    expected = json.loads((ROOT / "tests/formats/imported-2/expected.json").read_bytes())
    assert tok.render(expected["chat"], prompt=True)[0] == expected["ids"]
    assert model(torch.tensor([expected["ids"]]))[0][0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-4)


def test_a_gated_model_gets_the_remedy(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def download(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)  # its constructor wants an HTTP response

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match="accept its licence.*hf auth login"):
        imported("someone/model")


@pytest.mark.parametrize("fault", [None, "config.json", "chat_template.jinja"])
def test_the_weights_are_downloaded_only_after_the_checks(fault, monkeypatch):
    def download(name, allow_patterns, **_):
        Path("cache").mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in Path("theirs").glob(pattern)):
            shutil.copy(path, "cache")
        return "cache"

    their_model("Qwen2")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    if fault:
        numbered = "{% for m in messages %}{{ loop.index }}{{ m.content }}<|im_end|>{% endfor %}"
        Path("theirs", fault).write_text(json.dumps({"model_type": "gptj"}) if fault == "config.json" else numbered)
        with pytest.raises(UserError, match="gptj|chat_template"):
            imported("someone/model")
    else:
        assert imported("someone/model")[0].config.qkv_bias
    assert Path("cache/config.json").exists() and Path("cache/model.safetensors").exists() == (not fault)


@pytest.mark.real
@families
def test_llama_cpp_gives_the_same_ids_probabilities_and_reply(family):
    their_model(family)
    imported()
    chats = write_chats("chats.jsonl", [chat("the owl", "flew on", "and then", "sat")])
    sft.main(f"--base model.pt --chats {chats} --lr 0.01 --lr-embed 0.01 --steps 60 --device cpu".split())
    with served() as ask:
        assert_same_ids(ask, checkpoint.load("model.pt")[1], awkward_texts(100, ["2023"]))
        assert_same_probabilities(ask, checkpoint.load("model.pt")[0])
    Path("float32.gguf").unlink()
    with served("runs/chat/ckpt_final.pt") as ask:
        question = chat("the owl", "flew on", "and then")
        reply = ask("v1/chat/completions", messages=question, temperature=0, max_tokens=9)["choices"][0]
    assert (reply["message"]["content"], reply["finish_reason"]) == ("sat", "stop")
