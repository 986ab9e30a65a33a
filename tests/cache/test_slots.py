import pytest

from warmchat.cache.slots import SlotCache
from warmchat.cache.types import NO_SESSION, CacheKey


def make(tokens):
    freed = []

    def rewind(slot, length):
        if not length:
            freed.append(slot)
        return length

    return SlotCache(tokens, 2, rewind, clone=None), freed


def use(cache, tokens, session, salt=b"a", namespace=0):
    allocation = cache.acquire(tokens, CacheKey(salt, session, namespace=namespace))
    cache.release(allocation, tokens)
    return allocation.reused


def test_a_slot_is_reused_up_to_the_first_difference_and_under_the_same_salt():
    cache, _ = make(50)
    use(cache, [1, 2, 3, 4], "s")
    assert use(cache, [1, 2, 9, 9], "s") == 2
    assert use(cache, [1, 2, 9, 9], "s", salt=b"b") == 0


@pytest.mark.parametrize("session", ["s", NO_SESSION])
def test_a_slot_is_reused_in_its_own_namespace_only(session):
    cache, _ = make(50)
    assert [use(cache, [1, 2, 3, 4], session, namespace=namespace) for namespace in (0, 1, 1)] == [0, 0, 3]


def test_the_oldest_idle_slot_makes_room_and_running_ones_never_do():
    cache, freed = make(20)
    use(cache, [1] * 6, "old")
    use(cache, [1] * 6, "new")
    allocation = cache.acquire([2] * 6, CacheKey(b"a", "running"))
    assert freed == [0]
    assert cache.acquire([3] * 11, CacheKey(b"a", "late")) is None
    assert cache.grow(allocation, 18)
    assert freed == [0, 1]
    assert not cache.grow(allocation, 19)
