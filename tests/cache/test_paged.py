from hypothesis import given
from hypothesis import strategies as st

from tests.support.pools import PAGE, Pool


def test_a_partial_last_page_is_reused():
    pool = Pool(8)
    assert [pool.reused(range(length)) for length in (6, 11, 11)] == [0, 6, 10]


def test_a_branch_leaves_the_original_warm():
    pool = Pool(8)
    pool.reused(range(10))
    assert pool.reused([0, 1, 2, 3, 4, 5, 99, 99]) == 6
    assert pool.reused(range(12)) == 10


def test_another_owner_reuses_nothing():
    pool = Pool(200)
    pool.reused(range(200))
    assert pool.reused(range(200), salt=b"b") == 0


def test_the_least_recently_used_session_loses_its_end_first():
    pool = Pool(6)
    pool.reused(range(12))
    pool.reused(range(100, 108))
    pool.reused(range(200, 208))
    assert pool.reused(range(100, 108)) == 7
    assert pool.reused(range(12)) in (4, 8)


def test_one_sequence_can_fill_the_pool_and_be_regenerated():
    pool = Pool(3)
    assert [pool.reused(range(12)), pool.reused(range(12))] == [0, 11]


def test_running_sequences_are_never_evicted():
    pool = Pool(3)
    allocation = pool.start(list(range(9)))
    assert pool.start([7]) is None
    assert not pool.cache.grow(allocation, 13)


def test_forgetting_a_session_keeps_only_what_others_used():
    pool = Pool(16)
    pool.reused(range(14), session="gone")
    pool.reused([*range(8), 50], session="stays")
    pool.cache.forget("gone")
    assert pool.reused(range(14), session="new") == 8


ACTIONS = st.tuples(
    st.sampled_from(["start", "start", "end", "cut", "forget"]),
    st.sampled_from("abc"),
    st.lists(st.integers(0, 1), min_size=1, max_size=6),
    st.integers(0, 18),
)


@given(st.lists(ACTIONS, max_size=60))
def test_any_use_gives_the_right_kv_and_leaks_no_page(actions):
    pool, running, history = Pool(9), {}, dict.fromkeys("abc", ())
    for action, session, tokens, keep in actions:
        if session in running:
            computed = list(history[session])
            pool.end(running.pop(session), computed[:keep] if action == "cut" else computed)
        if action == "forget":
            pool.cache.forget(session)
        elif action == "start":
            history[session] = [*history[session][:keep], *tokens]
            if allocation := pool.start(history[session], b"x" if session == "c" else b"y", session):
                running[session] = allocation
    for session, allocation in running.items():
        pool.end(allocation, history[session])
    assert pool.cache.allocated == 0
    assert sorted(pool.start([5] * 9 * PAGE).pages) == list(range(9))


def test_sharing_the_start_of_a_page_does_not_keep_the_rest_of_it():
    pool = Pool(8)
    pool.reused(range(8), session="gone")
    pool.reused(range(5), session="stays")
    pool.cache.forget("gone")
    assert pool.reused(range(9), session="new") == 5
