"""A merged adapter gives the scores of the base model with the adapter running beside it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSeq2SeqLM

from tests.support.loading import assert_same_scores, edit_json, load
from tests.support.lora import Adapter
from tests.support.models import VOCABULARY, logits_of, open_runner, open_unquantised, save_tiny_model
from tests.support.prequantised import save_tiny_quantised
from tests.support.seq2seq import save_tiny_seq2seq
from tests.support.tokenizers import byte_fallback, for_transformers
from tests.support.vision import save_tiny_vision_model
from tests.support.wrapped import save_wrapped_model
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.locate import find_checkpoint
from warmchat.models.reference.pretrained import load_causal_lm, load_pretrained
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.runners.hf.vision.finding import find_tower

TOKENS = torch.arange(10, 50)[None]
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def find(folder):
    return find_checkpoint(str(folder), lambda *_: None)


def assert_same_logits(folder, model):
    with torch.no_grad():
        merged = load_causal_lm(find(folder), "cpu", "float32")
        torch.testing.assert_close(merged(TOKENS).logits, model(input_ids=TOKENS).logits, atol=2e-4, rtol=0)


def with_patterns(adapter):
    adapter.add_lora("q_proj", rank=2, scale=4).add_lora("0.mlp.up_proj", scale=0.5).add_lora("1.mlp.up_proj")


CASES = {
    "plain": ("llama", lambda a: a.add_lora("_proj"), {}),
    "patterns": (
        "llama",
        with_patterns,
        {"rank_pattern": {"proj": 9, "q_proj": 2}, "alpha_pattern": {r"^model.*0\.mlp.up_proj": 2}},
    ),
    "rsLoRA": ("llama", lambda a: a.add_lora("v_proj", scale=4), {"use_rslora": True}),
    "DoRA": ("qwen2", lambda a: a.add_lora(("_proj", "embed_tokens"), dora=True), {"use_dora": True}),
    "Conv1D": ("gpt2", lambda a: a.add_lora(("c_attn", "c_proj", "lm_head")), {"fan_in_fan_out": True}),
    "DoRA on Conv1D": ("gpt2", lambda a: a.add_lora("c_proj", dora=True), {"use_dora": True}),
    "a tied table alone": ("llama", lambda a: a.add_lora("embed_tokens"), {}),
    "a tied head alone": ("llama", lambda a: a.add_lora("lm_head"), {}),
    "a scaled table": ("gemma3_text", lambda a: a.add_lora("embed_tokens"), {}),
    "a saved table": ("llama", lambda a: a.retrain(TABLE), {"modules_to_save": ["embed_tokens"]}),
    "a saved head and norm": (
        "llama",
        lambda a: a.add_lora("q_proj").retrain(HEAD).retrain("model.norm.weight"),
        {"modules_to_save": ["lm_head", "norm"]},
    ),
    "trained biases": (
        "qwen2",
        lambda a: (
            a.add_lora("q_proj")
            .retrain("model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.q_proj.base_layer.bias")
            .retrain("model.layers.1.self_attn.v_proj.bias")
        ),
        {"bias": "all"},
    ),
    "a bias on B": ("qwen2", lambda a: a.add_lora("v_proj", bias=True), {"lora_bias": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merged_adapter_equals_the_adapter_run_beside_its_base(tmp_path, case):
    architecture, train, settings = CASES[case]
    adapter = Adapter(save_tiny_model(tmp_path / "base", architecture))
    train(adapter)
    assert_same_logits(adapter.save(tmp_path / "adapter", tmp_path / "base", **settings), adapter.model)


@pytest.mark.parametrize(("architecture", "runner"), [("llama", "packed"), ("bloom", "stock")])
def test_an_adapter_beside_the_weights_is_merged_on_the_float_runners(tmp_path, architecture, runner):
    adapter = Adapter(save_tiny_model(tmp_path, architecture)).add_lora(("_proj", "query_key_value", "lm_head"))
    opened = open_runner(adapter.save(tmp_path, "someone/elsewhere"), "float32")
    assert opened.name == runner
    assert_same_scores(opened, adapter.model)


def test_the_fused_runner_merges_an_adapter_and_only_then_quantises(tmp_path):
    adapter = Adapter(save_tiny_model(tmp_path / "base", "llama")).add_lora(("_proj", "lm_head"))
    folder = adapter.save(tmp_path / "base", "someone/elsewhere")
    assert_same_scores(open_unquantised(folder), adapter.model, 0.02)
    load_causal_lm(find(folder), "cpu", "float32").save_pretrained(tmp_path / "merged")
    runners = [open_runner(each, "int8") for each in (folder, tmp_path / "merged")]
    assert [each.name for each in runners] == ["fused", "fused"]
    assert np.array_equal(*(logits_of(each, TOKENS[0].tolist()) for each in runners))


def test_a_base_whose_stored_names_lack_the_models_prefix(tmp_path):
    model = save_tiny_model(tmp_path, "gpt2")
    model.transformer.save_pretrained(tmp_path)
    assert_same_logits(Adapter(model).add_lora(("c_attn", "wte")).save(tmp_path), model)


def test_an_encoder_decoder_model_takes_an_adapter(tmp_path):
    model, _ = save_tiny_seq2seq(tmp_path, "t5")
    Adapter(model).add_lora((".q", ".v")).save(tmp_path)
    merged = load_pretrained(AutoModelForSeq2SeqLM, find(tmp_path), "cpu", "float32")
    with torch.no_grad():
        logits = [each(input_ids=TOKENS, decoder_input_ids=TOKENS).logits for each in (merged, model)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


def test_added_tokens_grow_a_tied_table_and_its_head(tmp_path):
    model = save_tiny_model(tmp_path, "llama")
    model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    adapter = Adapter(model).add_lora("embed_tokens")
    adapter.tensors["model.embed_tokens.base_layer.weight"] = model.get_parameter(TABLE)
    assert_same_logits(adapter.save(tmp_path), model)
    assert find(tmp_path).config.vocab_size == VOCABULARY + 4


def test_trained_tokens_replace_their_rows_in_a_tied_table_and_its_head(tmp_path):
    adapter = Adapter(save_tiny_model(tmp_path, "llama"))
    rows = adapter.tensors["model.embed_tokens.token_adapter.trainable_tokens_delta"] = adapter.noise(2, 128)
    adapter.model.get_parameter(TABLE).data[[20, 12]] = rows
    assert_same_logits(adapter.save(tmp_path, trainable_token_indices=[20, 12]), adapter.model)


@pytest.mark.parametrize("tower", ["vision_model", "vision_tower"])
def test_a_vision_tower_gets_its_part_of_the_adapter(tmp_path, tower):
    model = save_tiny_vision_model(tmp_path)[0] if tower == "vision_model" else save_wrapped_model(tmp_path, "gemma3")
    assert_same_logits(Adapter(model).add_lora("q_proj").save(tmp_path), model)
    name, inputs = f"{tower}.encoder.layers.0.self_attn.q_proj", torch.randn(3, 32)
    weight, bias = (find_tower(find(tmp_path)).read(f"{name}.{part}") for part in ("weight", "bias"))
    torch.testing.assert_close(inputs @ weight.T + bias, model.model.get_submodule(name)(inputs))


def test_reading_a_merged_tensor_again_gives_the_same_values(tmp_path):
    Adapter(save_tiny_model(tmp_path, "llama")).retrain(HEAD).add_lora(("lm_head", "embed_tokens")).save(tmp_path)
    checkpoint = find(tmp_path)
    first = [checkpoint.tensor(name).clone() for name in (HEAD, TABLE)]
    torch.testing.assert_close([checkpoint.tensor(name) for name in (HEAD, TABLE)], first, atol=0, rtol=0)


@pytest.fixture
def adapter(tmp_path):
    return Adapter(save_tiny_model(tmp_path / "base", "llama")).add_lora("q_proj")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "expected the peft_type LORA, got IA3"),
        ({"peft_type": "PROMPT_TUNING"}, "--soft-prompt"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4, changes the base weights"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"r": 16}, "expected matrices of rank 16 for model.layers.0.self_attn.q_proj"),
        ({"r": "many"}, "has a bad r"),
        ({"alpha_pattern": {"(": 1}}, "has a bad alpha_pattern"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "has no base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/base"}, "needs its base model: model '/no/such/base' is neither"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused_by_name(adapter, tmp_path, settings, words):
    with pytest.raises(StartupError, match=words):
        find(adapter.save(tmp_path / "adapter", tmp_path / "base", **settings))


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("score.weight", torch.ones(2, 128), "score.weight, which the base model does not have"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", torch.ones(4, 128), "up_proj.lora_A.weight is not part of"),
        ("model.layers.0.self_attn.q_proj.lora_E", torch.ones(4, 1), "q_proj.lora_E is not part of"),
        ("model.layers.0.self_attn.q_proj.lora_magnitude_vector", torch.ones(128), "lora_magnitude_vector is not"),
        ("model.layers.0.self_attn.q_proj.lora_B.bias", torch.ones(128), "q_proj.bias, which the base model does not"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", torch.ones(4, 64), r"\[128, 128\] for .*got \[128, 64\]"),
        ("model.norm.weight", torch.full((128,), torch.nan), "model.norm.weight does not hold finite"),
    ],
)
def test_no_tensor_is_dropped(adapter, tmp_path, name, tensor, words):
    adapter.tensors[name] = tensor
    with pytest.raises(StartupError, match=f"cannot merge the adapter of .*{words}"):
        find(adapter.save(tmp_path / "base"))


def test_an_adapter_without_readable_weights_is_refused(adapter, tmp_path):
    weights = adapter.save(tmp_path / "base") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:50])
    with pytest.raises(StartupError, match=r"cannot read adapter_model\.safetensors"):
        find(tmp_path / "base")
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(StartupError, match="only pickled weights"):
        find(tmp_path / "base")


def test_a_quantised_base_and_a_second_adapter_are_refused(adapter, tmp_path):
    save_tiny_quantised(tmp_path / "gptq")
    with pytest.raises(StartupError, match="its base model is quantised"):
        find(adapter.save(tmp_path / "adapter", tmp_path / "gptq"))
    with pytest.raises(StartupError, match="has an adapter too"):
        find(adapter.save(tmp_path / "adapter", adapter.save(tmp_path / "base")))


def test_a_soft_prompt_beside_the_weights_is_left_for_its_own_flag(adapter, tmp_path):
    fingerprint = find(tmp_path / "base").fingerprint
    checkpoint = find(adapter.save(tmp_path / "base", peft_type="PROMPT_TUNING"))
    assert (checkpoint.lora, checkpoint.fingerprint) == (None, fingerprint)


def test_the_adapter_is_part_of_the_fingerprint(adapter, tmp_path):
    base, folder = tmp_path / "base", adapter.save(tmp_path / "adapter", "../base")
    fingerprints = [find(base).fingerprint, find(folder).fingerprint]
    edit_json(folder / "adapter_config.json", lora_alpha=9)
    fingerprints.append(find(folder).fingerprint)
    fingerprints.append(find(adapter.add_lora("v_proj").save(folder, "../base", lora_alpha=9)).fingerprint)
    assert len(set(fingerprints)) == 4
    assert Checkpoint("beside", adapter.save(base, "../base", lora_alpha=9)).fingerprint == fingerprints[-1]


def test_an_adapters_own_tokenizer_and_template_each_win_over_the_bases(adapter, tmp_path):
    folder = adapter.save(tmp_path / "adapter", tmp_path / "base")
    base, own = load_tokenizer(find(tmp_path / "base")), for_transformers(byte_fallback(), None)
    (folder / "chat_template.jinja").write_text("{{ 'own' }}")
    tokenizer = load_tokenizer(find(folder))
    assert (tokenizer.get_vocab(), tokenizer.chat_template) == (base.get_vocab(), "{{ 'own' }}")
    (folder / "chat_template.jinja").unlink()
    own.save_pretrained(folder)
    tokenizer = load_tokenizer(find(folder))
    assert (tokenizer.get_vocab(), tokenizer.chat_template) == (own.get_vocab(), base.chat_template)


def test_the_served_model_names_its_adapter_and_takes_its_defaults(adapter, tmp_path):
    folder = adapter.save(tmp_path / "adapter", "base")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    model = load(folder, tmp_path / "cache")
    assert (model.notes["adapter"], model.defaults.top_k) == (f"{folder}, merged into base", 7)


def test_an_adapter_config_that_was_left_beside_merged_weights_is_ignored_with_a_warning(tmp_path, caplog):
    save_tiny_model(tmp_path, "llama")
    plain = Checkpoint("tiny", tmp_path).fingerprint
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    assert find_checkpoint(str(tmp_path), lambda *_: None).fingerprint == plain
    assert "No adapter is merged" in caplog.text


def test_an_adapter_beside_weights_that_include_it_is_refused(adapter, tmp_path):
    folder = adapter.save(tmp_path / "base", "someone/elsewhere")
    assert "adapter" in load(folder, tmp_path / "cache").notes
    checkpoint = find(folder)
    save_file({name: checkpoint.tensor(name).clone() for name in checkpoint.tensor_files}, tmp_path / "merged")
    (tmp_path / "merged").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match="applied twice"):
        load(folder, tmp_path / "cache")
    assert "adapter" in load(adapter.save(folder, "."), tmp_path / "cache").notes


def test_an_adapter_that_has_lost_its_config_is_not_left_out(adapter, tmp_path):
    (adapter.save(tmp_path / "base") / "adapter_config.json").unlink()
    with pytest.raises(StartupError, match=r"but no adapter_config\.json"):
        find(tmp_path / "base")
