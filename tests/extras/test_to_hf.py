import io
import json
from pathlib import Path

import pytest
import sentencepiece as spm
import torch
from helpers import (
    AWKWARD,
    CORPUS,
    TAUGHT,
    WITH_TOOLS,
    awkward_texts,
    chat,
    exported,
    ids,
    imported,
    prose,
    refused,
    save,
    their_model,
    write_chats,
    write_pairs,
)

import model as model_py
from extras import dpo, lora, to_gguf, to_hf
from support import UserError, chats, checkpoint
from tokenizer import Tokenizer


def users_tokenizer(**options):
    model = io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "minloglevel": 2} | options
    spm.SentencePieceTrainer.train(sentence_iterator=iter(prose(800).splitlines()), model_writer=model, **settings)
    return Tokenizer.from_sentencepiece(model.getvalue())


@pytest.mark.parametrize("kind", ["bpe", "char", "llama's"])
def test_the_same_ids_on_awkward_text(kind):
    if kind == "llama's":
        tok = users_tokenizer(normalization_rule_name="identity", remove_extra_whitespaces=False)
    else:
        tok = Tokenizer.train(CORPUS, 420, kind)
    save(tok)
    theirs = exported()[1]
    for text in awkward_texts(300, ["\u2581", "<unk>", "\0"]):
        assert theirs.encode(text) == [tok["<|endoftext|>"], *tok.encode(text)], text
        assert theirs.decode(tok.encode(text)) == tok.decode(tok.encode(text))
    save(tok, is_chat=True)
    theirs = exported(out="chat")[1]
    for text in AWKWARD:
        turns = [{"role": "system", "content": text}, *chat(text, text, text), {"role": "tool", "content": text}]
        assert theirs.apply_chat_template(turns, add_generation_prompt=True)["input_ids"] == tok.render(turns, True)[0]


@pytest.mark.parametrize("qk_norm", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_the_same_logits(tok, qk_norm, tied):
    model, x = save(tok, qk_norm=qk_norm, tied=tied, kv_heads=2, head_size=16, rope_base=500.0), ids(2, 70)
    torch.testing.assert_close(exported()[0](x).logits, model(x)[0], atol=1e-4, rtol=1e-4)


def test_the_pipeline_gives_the_taught_reply_after_one_start_token(trained):
    from transformers import pipeline

    theirs = exported(trained / "runs/chat/ckpt_final.pt")[1]
    for taught in TAUGHT:
        said = pipeline("text-generation", "hf")(taught[:3], do_sample=False, max_new_tokens=30)[0]["generated_text"]
        assert said == taught
    twice_encoded = theirs.encode(theirs.apply_chat_template(TAUGHT[0], tokenize=False))
    assert twice_encoded.count(theirs.bos_token_id) == 1 and "parameters" in Path("hf/README.md").read_text()


def test_a_default_system_text_stays_text(tok):
    tok = Tokenizer(tok.spec | {"chat": tok.spec["chat"] | {"system": "{{ 7*7 }} {% x %} \"'\\n\n🦉"}})
    save(tok, is_chat=True)
    assert exported()[1].apply_chat_template(chat("hi"))["input_ids"] == tok.render(chat("hi"))[0]


def test_the_template_renders_parts_tool_calls_and_roles_as_the_reader_does(tok):
    tok = Tokenizer(tok.spec | {"chat": tok.spec["chat"] | {"system": "The default."}})
    save(tok, is_chat=True)
    theirs, [ours] = exported()[1], chats.read(write_chats("c.jsonl", [WITH_TOOLS]))
    assert theirs.apply_chat_template(WITH_TOOLS, tokenize=False) == tok.decode(tok.render(ours)[0])
    with pytest.raises(Exception, match="only text"):
        theirs.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])


def test_what_cannot_be_exact_is_refused_and_leaves_nothing():
    save(users_tokenizer())
    with pytest.raises(ValueError, match="normalises text"):
        exported()
    save(Tokenizer.train(CORPUS, 420, "unigram"))
    with pytest.raises(ValueError, match="unigram"):
        exported()
    assert sorted(path.name for path in Path().iterdir()) == ["model.pt", "text.txt"]
    with pytest.raises(ValueError, match="nothing is overwritten"):
        exported(out=".")


def window_in_attend(patch):
    attend = model_py.attend
    band = torch.ones(80, 80, dtype=torch.bool).tril().triu(-70)  # only the last few positions of the context feel it
    for name in ("attend", "attend_quickly"):
        patch.setattr(model_py, name, lambda q, k, v, mask: attend(q, k, v, band[: q.size(2), : k.size(2)]))


def window_in_the_mask(patch):
    band = torch.ones(80, 80, dtype=torch.bool).tril().triu(-70)
    patch.setattr(model_py, "attention_mask", lambda x, *_: band[: x.size(-1), : x.size(-1)])


def value_residual(patch):
    forward, values = model_py.QKV.forward, []

    def mixed(self, x):
        q, k, v = forward(self, x)
        values.append(v)
        return q, k, v if len(values) % 2 else (v + values[-2]) / 2

    patch.setattr(model_py.QKV, "forward", mixed)


def added_parameter(patch):
    init, forward = model_py.Block.__init__, model_py.Block.forward
    gain = torch.nn.Parameter(torch.ones(1))
    patch.setattr(model_py.Block, "__init__", lambda self, cfg: init(self, cfg) or setattr(self, "gain", gain))
    patch.setattr(model_py.Block, "forward", lambda self, x, *rest: forward(self, x * self.gain, *rest))


def no_gate(patch):
    init = model_py.FeedForward.__init__
    patch.setattr(model_py.FeedForward, "__init__", lambda self, cfg: init(self, cfg) or delattr(self, "gate"))
    patch.setattr(model_py.FeedForward, "forward", lambda self, x: self.down(self.up(x).relu()))


def edited_encode(patch):
    encode = Tokenizer.encode
    patch.setattr(
        Tokenizer, "encode", lambda self, text, allow_special=False: encode(self, text.lower(), allow_special)
    )


def edited_render(patch):
    render = Tokenizer.render
    patch.setattr(Tokenizer, "render", lambda self, turns, prompt=False: render(self, turns[-1:], prompt))


@pytest.mark.parametrize("script", [to_hf, to_gguf])
@pytest.mark.parametrize(
    ("fork", "says"),
    [
        (window_in_attend, "logits .* from token 72 of 80"),
        (window_in_the_mask, "logits .* from token 72 of 80"),
        (value_residual, "logits"),
        (added_parameter, "logits"),
        (no_gate, "logits"),
        (edited_encode, "Tokenizer.encode"),
        (edited_render, "Tokenizer.render"),
    ],
)
def test_a_fork_is_refused_with_its_cause_and_leaves_nothing(tok, script, fork, says, monkeypatch):
    fork(monkeypatch)
    save(tok, is_chat=True)
    with pytest.raises(UserError, match=says):
        script.main(["model.pt", "--out", "new/export"])
    assert sorted(path.name for path in Path().iterdir()) == ["model.pt", "text.txt"]


def test_a_head_that_is_only_for_training_is_named_and_left_out(tok, monkeypatch, capsys):
    import gguf

    def with_head(self, cfg):
        init(self, cfg)
        self.second_unembed = torch.nn.Linear(cfg.width, cfg.vocab, bias=False)

    init = model_py.GPT.__init__
    monkeypatch.setattr(model_py.GPT, "__init__", with_head)
    model, x = save(tok), ids(2, 70)
    theirs = exported()[0]
    to_gguf.main(["model.pt", "--out", "model.gguf"])
    assert capsys.readouterr().err.count("second_unembed.weight") == 2
    torch.testing.assert_close(theirs(x).logits, model(x)[0], atol=1e-4, rtol=1e-4)
    stored = sum(tensor.n_elements for tensor in gguf.GGUFReader("model.gguf").tensors)
    assert stored == theirs.num_parameters() == model.num_params() - model.second_unembed.weight.numel()


def test_the_folder_has_what_transformers_4_reads(tok):
    """llama.cpp's converter runs on that version, which knows neither rope_parameters nor TokenizersBackend."""
    save(tok, qk_norm=False, rope_base=500.0, rope_scaling=[8.0, 1.0, 4.0, 64])
    exported()
    config, of_tokenizer = (json.loads(Path(f"hf/{name}.json").read_bytes()) for name in ("config", "tokenizer_config"))
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (500, 8)
    assert config["architectures"] == ["LlamaForCausalLM"]
    assert of_tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert len({path.stat().st_mode for path in Path("hf").iterdir()}) == 1  # whoever may read one may read all


def test_bfloat16_halves_the_weights_and_only_rounds_them(tok):
    from transformers import AutoModelForCausalLM

    save(tok)
    whole = exported()[0].state_dict()
    to_hf.main(["model.pt", "--out", "half", "--dtype", "bfloat16"])
    for name, weight in AutoModelForCausalLM.from_pretrained("half").state_dict().items():
        assert weight.dtype == torch.bfloat16 and weight.equal(whole[name].bfloat16())
    assert Path("half/model.safetensors").stat().st_size < 0.52 * Path("hf/model.safetensors").stat().st_size


def adapt(base="model.pt", *flags, out="lora"):
    chats = write_chats("chats.jsonl", [chat("the owl", "flew on")])
    usual = ["--steps=3", "--replay=0", "--rank=2", "--alpha=5", "--lr=0.02", "--context=64"]
    lora.main(["--base", base, "--chats", chats, "--out", out, *usual, *flags])
    return f"{out}/ckpt_final.pt"


@pytest.mark.parametrize(("family", "stage"), [("Llama", lora), ("Qwen3", dpo)], ids=["lora", "dpo"])
def test_peft_gives_our_logits_with_the_adapters_alone(family, stage):
    from peft import AutoPeftModelForCausalLM
    from safetensors.torch import load_file
    from transformers import AutoTokenizer

    base = their_model(family, eos_token_id=2)[0]
    imported()
    if stage is lora:
        adapt("model.pt", "--system", "Be a cat.")
    else:
        dpo.main(f"--base model.pt --pairs {write_pairs(4)} --rank 2 --steps 2 --replay 0 --out lora".split())
    to_hf.main(["lora/ckpt_final.pt", "--adapter", "theirs", "--out", "peft"])
    (model, tok, _), x = checkpoint.load("lora/ckpt_final.pt"), ids(2, 70)
    found = AutoPeftModelForCausalLM.from_pretrained("peft")(x).logits
    torch.testing.assert_close(found, model(x)[0], atol=1e-4, rtol=1e-4)
    assert (found - base(x).logits).abs().max() > 0.01
    saved = load_file("peft/adapter_model.safetensors")
    assert len(saved) == 2 * 7 * 2 and all(".lora_" in name for name in saved)
    assert (
        AutoTokenizer.from_pretrained("peft").apply_chat_template(chat("hi"))["input_ids"] == tok.render(chat("hi"))[0]
    )
    assert "base_model: theirs" in Path("peft/README.md").read_text() and not Path("peft/config.json").exists()


def test_adapters_are_refused_unless_they_are_the_whole_change_to_the_named_model(capsys):
    def says(path, base="theirs"):
        return refused(to_hf.main, [path, "--adapter", base, "--out", "new/peft"], capsys)

    their_model(tie_word_embeddings=False, eos_token_id=2)
    imported()
    assert "without --adapter" in says("model.pt")
    once = adapt()
    assert "neither a model's folder nor a hub name" in says(once, "no/such/folder")
    assert "q_proj.weight has changed outside the adapters" in says(adapt(once, out="twice"))
    content = torch.load(once)
    content["model"]["embed.weight"][399, 0] += 1e-4  # far too little to show in the logits
    torch.save(content, "edited.pt")
    assert "embed_tokens.weight has changed" in says("edited.pt")
    settings = json.loads(Path("theirs/config.json").read_bytes())
    Path("theirs/config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    assert "logits differ" in says(once)
    their_model(hidden_size=64)
    assert "theirs with these adapters is not this model" in says(once) and not Path("new").exists()
