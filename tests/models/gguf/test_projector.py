"""Finding and fetching a GGUF model's image projector."""

import numpy as np
import pytest

from tests.support.gguf_files import save_tiny_gguf, write_gguf
from tests.support.loading import find
from warmchat.models.files.gguf_names import projectors_for
from warmchat.models.files.locate import open_downloaded

REPOSITORY = "owner/tiny-GGUF"
TOWER = {"v.post_ln.weight": np.ones(8, np.float32)}


def save_gemma(path, **options):
    save_tiny_gguf(path, "gemma3_text", "gemma3", **options)
    return path


def save_projector(path):
    return write_gguf(path, "clip", {"projector_type": "gemma3"}, TOWER)


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("gemma-3-4b-it-Q4_K_M", "gemma-3-4b-it-UD-Q2_K_XL mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj-F16"),
        ("gemma-3-4b-it-Q8_0", "mmproj-model-f16", "mmproj-model-f16"),
        ("Qwen3-VL-2B.i1-Q4_K_M", "Qwen3-VL-2B.mmproj-Q8_0 gemma-Q8_0", "Qwen3-VL-2B.mmproj-Q8_0"),
        ("gemma-12b-Q8_0", "gemma-4b-Q8_0 mmproj-gemma-4b-f16 mmproj-gemma-12b-bf16", "mmproj-gemma-12b-bf16"),
        ("gemma-12b-it-qat-Q4_0", "mmproj-gemma-12b-it-f16", "mmproj-gemma-12b-it-f16"),
        ("gemma-12b-Q8_0", "gemma-4b-Q8_0 mmproj-F16", None),
        ("gemma-12b-Q8_0", "mmproj-qwen-F16", None),
        ("gemma-12b-Q8_0", "._mmproj-F16", None),
    ],
)
def test_a_projector_is_taken_only_where_it_cannot_be_another_models(model, others, expected):
    names = [f"{name}.gguf" for name in (model, *others.split())]
    assert projectors_for(names[0], names)[:1] == ([f"{expected}.gguf"] if expected else [])


def test_the_projector_is_beside_the_model_or_inside_it(tmp_path):
    plain = save_gemma(tmp_path / "plain/tiny-Q8_0.gguf")
    assert find(plain).container.projector is None
    projector = save_projector(tmp_path / "plain/mmproj-F16.gguf")
    assert find(plain).container.projector == projector
    for folder, expected in {"UD-Q2_K_XL": projector, "other-Q8_0": None}.items():
        assert find(save_gemma(tmp_path / "plain" / folder / "tiny-Q2_K.gguf")).container.projector == expected
    bundled = save_gemma(tmp_path / "bundled/blob", tensors=TOWER)
    assert find(bundled).container.projector == bundled


def test_a_damaged_projector_only_turns_images_off(tmp_path, caplog):
    model = save_gemma(tmp_path / "files/tiny.gguf")
    (tmp_path / "files/mmproj-F16.gguf").write_bytes(b"GGUF")
    assert find(model).container.projector is None
    assert "Images are off: cannot read" in caplog.text


def test_one_projector_is_downloaded_with_the_model_and_a_failure_is_made_good_later(hub, tmp_path, caplog):
    save_gemma(tmp_path / "files/tiny-Q8_0.gguf")
    for kind in ("F32", "F16"):
        save_projector(tmp_path / f"files/mmproj-{kind}.gguf")
    hub.publish(REPOSITORY, tmp_path / "files")
    (projector := find(f"{REPOSITORY}:Q8_0").container.projector).unlink()
    assert hub.downloads == ["tiny-Q8_0.gguf", "mmproj-F16.gguf"]

    hub.requests.clear()
    assert (open_downloaded(REPOSITORY).container.projector, hub.requests) == (None, [])
    for blob in (projector.parents[2] / "blobs").iterdir():
        if b"projector_type" in blob.read_bytes():
            blob.unlink()
    hub.outage = 403
    assert find(REPOSITORY).container.projector is None
    assert "Images are off, as 'mmproj-F16.gguf' cannot be downloaded" in caplog.text
    hub.outage = None
    assert find(REPOSITORY).container.projector == projector
