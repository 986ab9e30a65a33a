import os
import shutil

import pytest

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import fingerprint


@pytest.fixture
def folder(tmp_path, tiny_llama):
    return shutil.copytree(tiny_llama[0], tmp_path / "model")


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been read. Every file counts as old enough for its hash to be remembered."""
    names, hash_file = [], fingerprint._hash_file
    monkeypatch.setattr(fingerprint, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(fingerprint, "_hash_file", lambda path: names.append(path.name) or hash_file(path))
    return names


def fingerprint_of(folder):
    return Checkpoint("tiny", folder, cache_dir=folder.parent / "cache").fingerprint


def test_a_second_start_reads_no_weights(folder, hashed):
    assert fingerprint_of(folder) == fingerprint_of(folder)
    assert hashed == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_one_changed_byte_shows_though_size_and_modification_time_are_kept(folder, hashed, name):
    before, status, content = fingerprint_of(folder), (folder / name).stat(), bytearray((folder / name).read_bytes())
    content[len(content) // 2] ^= 1
    while (folder / name).stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock may not have ticked yet
        (folder / name).write_bytes(content)
        os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint_of(folder) != before


def test_a_file_that_has_just_changed_is_hashed_again(folder, hashed, monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLE_SECONDS", 3600)
    assert fingerprint_of(folder) == fingerprint_of(folder)
    assert hashed.count("model.safetensors") == 2


def test_a_damaged_or_unusable_cache_changes_nothing(folder, hashed, tmp_path):
    expected = fingerprint_of(folder)
    for record in (tmp_path / "cache/hashes").iterdir():
        record.write_text(record.read_text()[:-5])
    assert fingerprint_of(folder) == expected
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()  # even root cannot make a folder under it
    assert fingerprint_of(folder) == expected
