import numpy as np
import pytest
import torch
from transformers import LlamaConfig, T5Config

from tests.support.adapters import save_adapter
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.prompt.multimodal.soft_prompts import load_soft_prompts

TABLE = torch.arange(6 * 64.0).reshape(6, 64)
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture
def checkpoint(tmp_path):
    LlamaConfig(hidden_size=64, max_position_embeddings=32).save_pretrained(tmp_path)
    return Checkpoint("tiny", tmp_path)


def rows_of(placeholders):
    return np.stack([each.block.rows().result()[each.row] for each in placeholders.values()])


def test_a_folder_or_its_file_gives_the_table_under_ids_of_its_own(tmp_path, checkpoint):
    folder, half = save_adapter(tmp_path / "a=b", TABLE), save_adapter(tmp_path / "half", TABLE.bfloat16())
    (half / CONFIG).unlink()
    prompts = load_soft_prompts([f"one={folder}", f"file={folder / WEIGHTS}", f"bare={half / WEIGHTS}"], checkpoint)
    np.testing.assert_array_equal(rows_of(prompts["one"]), TABLE)
    np.testing.assert_array_equal(rows_of(prompts["bare"]), TABLE.bfloat16().float())
    assert list(prompts["one"]) == list(prompts["file"])
    assert prompts["one"].keys().isdisjoint(prompts["bare"])


def test_an_encoder_decoder_model_takes_the_first_of_two_tables(tmp_path):
    T5Config(d_model=64).save_pretrained(tmp_path)
    folder = save_adapter(tmp_path / "adapter", TABLE, num_virtual_tokens=3, num_transformer_submodules=2)
    prompts = load_soft_prompts([f"one={folder}"], Checkpoint("tiny", tmp_path))
    np.testing.assert_array_equal(rows_of(prompts["one"]), TABLE[:3])
    (folder / CONFIG).unlink()
    with pytest.raises(StartupError, match=f"needs {CONFIG}"):
        load_soft_prompts([f"one={folder}"], Checkpoint("tiny", tmp_path))


@pytest.mark.parametrize(
    ("table", "changes", "cause"),
    [
        (TABLE, {"peft_type": "LORA"}, "expected a PROMPT_TUNING adapter, got LORA"),
        (TABLE, {"peft_type": "PREFIX_TUNING"}, "got PREFIX_TUNING"),
        (TABLE, {"tensor": "lora_A"}, "expected only the tensor prompt_embeddings, got lora_A"),
        (TABLE, {"num_virtual_tokens": 4}, "the table has 6 rows"),
        (torch.ones(6, 48), {}, r"width 64 for tiny, got a table of shape \(6, 48\)"),
        (torch.ones(64), {}, "shape"),
        (torch.ones(0, 64), {}, "shape"),
        (torch.ones(32, 64), {}, "fill the model's context"),
        (TABLE.long(), {}, "floating-point"),
        (1 / TABLE, {}, "NaN or infinity"),
    ],
)
def test_an_adapter_that_does_not_fit_names_the_cause(tmp_path, checkpoint, table, changes, cause):
    with pytest.raises(StartupError, match=f"--soft-prompt one: .*{cause}"):
        load_soft_prompts([f"one={save_adapter(tmp_path / 'adapter', table, **changes)}"], checkpoint)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "not a whole"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "pickled"),
        (lambda folder: (folder / WEIGHTS).unlink(), "there is no file"),
        (lambda folder: (folder / CONFIG).write_text("{"), f"cannot read {CONFIG}"),
    ],
)
def test_a_damaged_adapter_names_the_cause(tmp_path, checkpoint, damage, cause):
    damage(folder := save_adapter(tmp_path / "adapter", TABLE))
    with pytest.raises(StartupError, match=cause):
        load_soft_prompts([f"one={folder}"], checkpoint)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [(["{}"], "NAME=PATH"), (["={}"], "NAME=PATH"), (["a b={}"], "NAME=PATH"), (["a={}", "a={}"], "given twice")],
)
def test_a_bad_name_is_refused(tmp_path, checkpoint, entries, cause):
    folder = save_adapter(tmp_path / "adapter", TABLE)
    with pytest.raises(StartupError, match=cause):
        load_soft_prompts([entry.format(folder) for entry in entries], checkpoint)
