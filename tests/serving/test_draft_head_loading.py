"""Which draft head a model gets, and what is said of one that cannot be used."""

import pytest
from safetensors.torch import load_file, save_file

from tests.support.cheap_drafts import cheap_steps
from tests.support.draft_heads import save_assistant, save_with_mtp, write_assistant_gguf
from tests.support.gguf_hybrids import save_hybrid
from tests.support.models import save_tiny_model
from tests.support.wire import Wire
from warmchat.engine.speculative.head_drafter import FEWEST_IDS, wanted_ids
from warmchat.errors import StartupError
from warmchat.models.files.gguf_names import draft_head_for
from warmchat.serving.load import assembly, draft, loading
from warmchat.settings import Settings


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "MIN_TARGET_BYTES", 0)

    def load(model, draft_model="auto", **changes):
        given = {"device": "cpu", "threads": 1, "cache_dir": tmp_path / "cache", "disk_cache": 0} | changes
        loaded = loading.load_model(Settings(model=str(model), draft_model=str(draft_model), **given), lambda *_: None)
        loaded.runner.close()
        return loaded

    return load


@pytest.fixture
def gemma(tmp_path):
    return save_tiny_model(tmp_path / "gemma", "gemma4_text").config


def test_a_prediction_layer_is_preferred_to_the_automatic_draft_model_unless_drafting_is_off(load, tmp_path):
    save_tiny_model(tmp_path / "tuned", "qwen3_5_text")
    with_head, without = load(save_with_mtp(tmp_path / "qwen")), load(tmp_path / "tuned")
    assert "multi-token prediction layer" in with_head.notes["draft"] and not with_head.load_draft
    assert without.load_draft and not without.head
    switched_off = load(tmp_path / "qwen", "none")
    assert not switched_off.head and switched_off.cache.memory.layout != with_head.cache.memory.layout
    assert not load(tmp_path / "qwen", precision="float32").head


def test_an_assistant_is_downloaded_for_googles_own_model_alone(load, hub, gemma, tmp_path, caplog):
    save_assistant(tmp_path / "head", gemma)
    for name in ("google/tiny-it", "other/tiny-it", "google/lone-it"):
        hub.publish(name, tmp_path / "gemma")
        if "lone" not in name:
            hub.publish(f"{name}-assistant", tmp_path / "head")
    assert load("google/tiny-it").notes["draft"] == "google/tiny-it-assistant"
    assert not load("other/tiny-it").head and load("other/tiny-it", "other/tiny-it-assistant", precision="int8").head
    assert load("google/lone-it").load_draft and "'google/lone-it-assistant' was not found" in caplog.text


def test_a_gguf_head_is_downloaded_with_its_model_or_named(load, hub, tmp_path):
    model = save_hybrid(path := tmp_path / "files/tiny-F32.gguf", "gemma4_text")
    head = write_assistant_gguf(path.parent / "MTP/mtp-tiny-Q8_0.gguf", save_assistant(tmp_path / "head", model.config))
    hub.publish("owner/tiny-GGUF", path.parent)
    for _ in range(2):
        assert load("owner/tiny-GGUF").notes["draft"] == head.name
    assert len(hub.downloads) == 2
    assert load(path, head).head and not load(path).head


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["mtp-big-it-F16.gguf", "mtp-big-it-Q8_0.gguf", "mtp-small-it-Q8_0.gguf"], "mtp-big-it-Q8_0.gguf"),
        (["MTP-Big-it.gguf", "big-it-MTP-Q8_0.gguf"], "MTP-Big-it.gguf"),
        (["mtp-small-it.gguf", "eagle3-big-it.gguf", "mtp-big-it.txt"], None),
    ],
)
def test_a_gguf_head_is_matched_to_its_model_by_name(names, expected):
    assert draft_head_for("big-it-UD-Q4_K_XL.gguf", names) == expected


def test_a_head_that_does_not_fit_is_refused_if_named_and_passed_over_if_not(load, gemma, tmp_path, caplog):
    save_assistant(wide := tmp_path / "gemma-assistant", gemma, backbone_hidden_size=256)
    save_assistant(fitting := tmp_path / "fitting", gemma)
    save_tiny_model(tmp_path / "llama", "llama")
    for model, head, changes, words in [
        ("gemma", wide, {}, "for a model of width 256"),
        ("llama", fitting, {}, "a draft head for another family"),
        ("gemma", fitting, {"precision": "float32"}, "needs the fused CPU runner"),
    ]:
        with pytest.raises(StartupError, match=words):
            load(tmp_path / model, head, **changes)
    assert load(tmp_path / "gemma").load_draft and "for a model of width 256" in caplog.text


def test_a_damaged_prediction_layer_is_passed_over(load, tmp_path, caplog):
    weights = save_with_mtp(tmp_path / "qwen") / "model.safetensors"
    save_file({name: each for name, each in load_file(weights).items() if name != "mtp.norm.weight"}, weights)
    loaded = load(weights.parent)
    assert not loaded.head and "is not used" in caplog.text
    assert loaded.runner.token_bytes == load(weights.parent, "none").runner.token_bytes


async def test_a_prediction_layers_kv_comes_back_from_disk_with_the_models(start_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "profile_steps", cheap_steps)
    flags = {"model": str(save_with_mtp(tmp_path / "qwen")), "precision": "int8", "disk_cache": "64MB"}
    options, usages = {"temperature": 1.5, "seed": 1, "max_tokens": 200, "logit_bias": {"3": -100}}, []
    for _ in range(2):
        server = await start_tiny(**flags)
        usages.append(
            (await (await Wire.open(server)).turn("Rain falls. " * 60, parent="root", options=options))["usage"]
        )
        await server.stop()
    assert usages[0]["cached_tokens"] == 0 and usages[1]["cached_tokens"] > 100 and usages[0]["accepted_tokens"] > 20
    assert usages[0] == usages[1] | {"cached_tokens": 0}


def test_a_head_drafts_among_low_ids_until_the_text_needs_high_ones():
    assert wanted_ids([5] * 200 + [240_000] * 3) == FEWEST_IDS
    assert wanted_ids([5] * 200 + [150_000] * 20) == 150_001
