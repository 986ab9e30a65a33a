"""KV files are of no use without the text that they were computed from."""

import hashlib
import itertools
import os
import time
from array import array

import numpy as np
import pytest
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tests.support.pools import PAGE, Pool, kv_of, page_files, text
from warmchat.cache import pool as tiered_pool
from warmchat.cache.disk import cipher
from warmchat.cache.disk.files import HEADER, DiskPage, PageFiles, remove_other_formats, remove_session
from warmchat.cache.prefix import DAY, whole_pages
from warmchat.cache.types import NO_SESSION, CacheKey

KEY = CacheKey(b"the salt of an identity", "s")
SECRET = list(range(0x51525354, 0x51525354 + 4 * PAGE - 1))


@pytest.fixture
def start(tmp_path):
    """Each call closes the last pool, and starts another on the same folder."""
    pools = []

    def start(disk=100):
        if pools:
            pools[-1].cache.close()
        pools.append(Pool(16, disk=disk, folder=tmp_path))
        return pools[-1]

    yield start
    pools[-1].cache.close()


def decrypted(path, key):
    """By the library's one-shot call, which the server does not use."""
    data = path.read_bytes()
    return AESGCM(key).decrypt(data[HEADER.size :][:12], data[HEADER.size + 12 :], data[: HEADER.size])


@pytest.mark.parametrize("session", ["s", NO_SESSION])
def test_no_file_or_name_holds_a_token_its_kv_a_digest_or_a_key(start, tmp_path, session):
    pool = start()
    pool.reused(SECRET, salt=KEY.salt, session=session)
    pool.flush()
    secrets = [KEY.salt, *(array("i", [token]).tobytes() for token in SECRET)]
    secrets += [array("q", [kv_of(SECRET, position, KEY)]).tobytes() for position in range(len(SECRET))]
    for node in pool.cache.device.index.nodes():
        secrets += [node.digest[:8], node.parent[:8], cipher.file_key(pool.files._key, node.digest)[:8]]
    paths = page_files(tmp_path)
    assert len(paths) == 4 and len({path.stat().st_size for path in paths}) == 1  # a partial page looks like any other
    for path, secret in itertools.product(paths, secrets):
        assert secret not in path.read_bytes() and secret.hex() not in str(path)


def test_a_page_opens_only_with_its_own_tokens_those_before_it_and_the_salt(start):
    pool = start()
    pool.reused(SECRET[: 2 * PAGE], salt=KEY.salt)
    pool.flush()

    def key(tokens, cache_key=KEY):
        return cipher.file_key(pool.files._key, list(whole_pages(tokens, cache_key, PAGE))[-1].digest)

    first, second = (pool.files._path(pool.files.find(page), "s") for page in whole_pages(SECRET[:8], KEY, PAGE))
    kv = np.frombuffer(decrypted(second, key(SECRET[:8])), "int64")[:PAGE]
    assert kv.tolist() == [kv_of(SECRET, position, KEY) for position in range(4, 8)]
    for path, wrong in [
        (first, key([*SECRET[:3], 0])),
        (first, key(SECRET[:8])),
        (second, key(SECRET[:4])),
        (second, key([*SECRET[:7], 0])),
        (second, key([0, *SECRET[1:8]])),
        (second, key(SECRET[:8], CacheKey(b"another salt", "s"))),
        (second, key(SECRET[:8], CacheKey(KEY.salt, "s", namespace=1))),
    ]:
        with pytest.raises(InvalidTag):
            decrypted(path, wrong)


@pytest.mark.parametrize("size", [1, 64, 65, 1000])
def test_each_write_has_its_own_nonce_and_any_damage_is_noticed(tmp_path, size):
    files, digest, data = PageFiles(tmp_path, "model", size), hashlib.sha256().digest(), np.arange(size).astype("uint8")
    page, nonces = DiskPage(b"", [1], digest, 0, name=files.name_of(digest)), set()
    for _ in range(3):
        files.write(page, "s", data)
        (path,) = page_files(tmp_path)
        nonces.add((written := path.read_bytes())[HEADER.size :][:12])
    assert len(nonces) == 3 and files.read(page, ["s"]).tobytes() == data.tobytes()
    for position in range(0, len(written), 1 + size // 50):
        for damaged in (
            written[:position],
            written[:position] + bytes([written[position] ^ 1]) + written[position + 1 :],
        ):
            path.write_bytes(damaged)
            assert files.read(page, ["s"]) is None
    files.close()


def test_a_page_too_short_to_be_loaded_gets_no_file(start, tmp_path):
    pool = start()
    pool.reused(text(0, PAGE + 1))
    pool.flush()
    assert len(page_files(tmp_path)) == 1


@pytest.mark.parametrize("length", [2, 3, 4, 6, 14])
@pytest.mark.parametrize("session", ["s", "another", NO_SESSION])
def test_after_a_restart_a_history_of_any_length_is_found_by_any_session_with_no_search(start, length, session):
    start().reused(text(0, length))
    pool = start()
    assert not pool.cache.tiers.index.by_digest
    assert pool.cache.find_on_disk(text(0, length + 1), CacheKey(b"a", session)) is None
    assert pool.reused(text(0, length + 1), salt=b"b", session="stranger") == 0
    assert pool.reused(text(0, length + 1), session=session) == length


def test_a_file_from_before_a_restart_is_counted_once_and_replaced_by_its_longer_page(start, tmp_path):
    start().reused(text(0, 6))
    pool = start()
    pool.reused(text(0, 11))
    pool.flush()
    assert (len(page_files(tmp_path)), len(pool.cache.tiers.disk), pool.cache.tiers.anonymous) == (3, 3, {})


def test_files_that_no_prompt_has_named_are_evicted_and_expire(start, tmp_path, monkeypatch):
    start().reused(text(0, 16), session=NO_SESSION)
    pool = start(disk=6)
    pool.reused(text(1, 16))
    pool.flush()
    assert sorted(page.depth for page in pool.files.scan() if NO_SESSION in page.sessions) == [0, 1]
    later = time.time() + 2 * DAY
    with monkeypatch.context() as patched:
        patched.setattr(tiered_pool.time, "time", lambda: later)
        pool.cache.poll()
    pool.flush()
    assert ({path.parent.name for path in page_files(tmp_path)}, pool.cache.tiers.anonymous) == ({"s"}, {})


def test_deleting_a_session_of_an_unloaded_model_frees_the_files_that_no_other_session_has(start, tmp_path):
    pool = start()
    for length, session in [(12, "gone"), (12, NO_SESSION), (4, "stays")]:
        pool.reused(text(0, length), session=session)
    pool.flush()
    remove_session(tmp_path, "gone")
    assert sorted(path.parent.name for path in page_files(tmp_path)) == ["_", "stays"]


def plant(cache_dir, *folders):
    for folder in folders:
        (cache_dir / "kv" / folder / "s").mkdir(parents=True)
        (cache_dir / "kv" / folder / "s" / "page").write_bytes(array("i", SECRET).tobytes())


async def test_a_start_removes_other_formats_of_every_model_even_with_no_disk_cache(start_server, tmp_path):
    plant(tmp_path / "cache", "v1-aa", "v1-bb", "v2-aa", "v20-aa", "vacation")
    server = await start_server(disk_cache=0)
    assert sorted(path.name for path in (tmp_path / "cache" / "kv").iterdir()) == ["v2-aa", "vacation"]
    plant(tmp_path / "cache", "v1-aa")  # as an older replica that is still running would
    remove_session(server.backend.settings.cache_dir, "s")
    assert [path.parents[1].name for path in page_files(tmp_path / "cache")] == ["vacation"]


async def test_files_expire_even_with_no_disk_cache(start_server, tmp_path):
    plant(tmp_path / "cache", "v2-aa", "v2-bb")
    os.utime(tmp_path / "cache/kv/v2-aa/s/page", (0, 0))
    await start_server(disk_cache=0)
    assert [path.parents[1].name for path in page_files(tmp_path / "cache")] == ["v2-bb"]


def test_an_old_folder_that_cannot_be_removed_is_named(tmp_path, caplog):
    (tmp_path / "kv").mkdir()
    (tmp_path / "kv" / "v1-aa").symlink_to(tmp_path)
    remove_other_formats(tmp_path)
    assert "v1-aa" in caplog.text
