import os

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from warmchat.models.weights.disk_table import DiskTable, Shard, TableLayout
from warmchat.models.weights.safetensors_table import table_layout


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_rows_from_several_files_are_widened_as_torch_widens_them(tmp_path, dtype):
    every_fp8 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    table, pieces = every_fp8.reshape(16, 16).to(dtype), []
    for name, rows in {"b": table[:5], "a": table[5:]}.items():
        save_file({"other": torch.ones(3), "rows": rows.clone()}, tmp_path / name)
        pieces.append((tmp_path / name, "rows"))
    wanted = np.array([*range(15, -1, -1), 4, 4])
    np.testing.assert_array_equal(DiskTable(table_layout(pieces, 0.5))(wanted), table.float()[wanted] / 2)


def test_rows_of_a_quantised_gguf_table_are_dequantised(tmp_path):
    values = np.random.default_rng(0).uniform(-1, 1, (6, 64)).astype(np.float32)
    stored = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    (path := tmp_path / "table").write_bytes(b"header" + stored.tobytes())
    look_up = DiskTable(TableLayout((Shard(bytes(path), 6, 6),), stored.shape[1], "Q8_0"))
    np.testing.assert_allclose(look_up(np.array([5, 0, 2])), values[[5, 0, 2]], atol=1 / 127)


def test_a_file_that_was_cut_short_is_named(tmp_path):
    save_file({"rows": torch.ones(4, 8)}, path := tmp_path / "table.safetensors")
    look_up = DiskTable(table_layout([(path, "rows")], 1))
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(OSError, match=r"table\.safetensors has been cut short"):
        look_up(np.array([3]))
