"""A model with recurrent layers resumes from saved states, and its logits equal those of a cold start."""

import random

import pytest

from tests.support.engines import Driver
from tests.support.models import VOCABULARY, open_runner, save_tiny_model
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.types import NO_SESSION, StatePlan
from warmchat.engine.beams import BeamSearch
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.draft_tokens import DraftKind, DraftToken
from warmchat.prompt.boundaries import message_boundaries
from warmchat.runners.interface import Segment
from warmchat.sampling.params import SamplingParams

END, PAGE = 3, 32
OPEN_REPLY, OPEN_REASONING = [2, 7, 8], [9, 8]  # as in Qwen3.5, history has the first without the second


def words(rng, count):
    return rng.choices(range(10, VOCABULARY), k=count)


def render(messages):
    """A system prompt, and then users' messages and replies in turn."""
    tokens = []
    for index, message in enumerate(messages):
        tokens += [*(OPEN_REPLY if index and index % 2 == 0 else [2, 5, 8]), *message, END]
    return tokens + OPEN_REPLY + OPEN_REASONING


class Oracle:
    """Logits from a runner of its own, which never reuses anything."""

    def __init__(self, runner):
        self._runner = runner
        runner.open_cache(2048 * runner.token_bytes + 4 * runner.state_bytes)

    def logits(self, tokens, wanted):
        rows = []
        for start in range(0, len(tokens), 256):
            chunk = tokens[start : start + 256]
            segment = Segment(chunk, start, range(32), len(chunk), states=StatePlan(0, {start + len(chunk): 0}))
            rows += list(self._runner.submit([segment]).collect())
        return rows[len(rows) - wanted :]

    def check(self, prompt, turn):
        expected = self.logits(prompt + turn.tokens[:-1], len(turn.tokens))
        assert turn.reason != "error"
        assert all((choice.logits == row).all() for choice, row in zip(turn.choices, expected, strict=True))


class HalfRight:
    """Proposes the greedy continuation, with a wrong token somewhere in it."""

    KIND = DraftKind("half right", 0.9)

    def __init__(self, oracle, rng):
        self._oracle, self._rng = oracle, rng

    def propose(self, sequences, budget):
        for sequence in sequences:
            draft = []
            for _ in range(min(budget.max_tokens[sequence], self._rng.randrange(3))):
                draft.append(int(self._oracle.logits(sequence.tokens + draft, 1)[0].argmax()))
            draft = [*draft, 11, 12][: budget.max_tokens[sequence]]
            sequence.draft.tokens = [DraftToken(token, self.KIND, 0.99) for token in draft]

    def end(self, sequence):
        pass

    forget = end

    def close(self):
        pass


class Replica(Driver):
    def __init__(self, model, folder=None, host=0, tokens=2048, states=32, proposers=()):
        runner = open_runner(model, "int8", threads=1)
        super().__init__(runner, proposers=proposers, token_cost=0.01, states=2 * states)
        # Each pool gets exactly the size that is asked for.
        self.cache.__init__(tokens // PAGE, self.cache.memory, states, self.cache.saved_states.memory)
        pages, slots = (
            folder and PageFiles(folder, memory.layout, memory.page_bytes)
            for memory in (self.cache.memory, self.cache.saved_states.memory)
        )
        self.cache.add_tiers(8 * host, pages, 1000, tokens)
        self.cache.saved_states.add_tiers(host, slots, 100)

    def send(self, prompt, max_tokens=5, shared_length=0, **options):
        boundaries = message_boundaries(prompt, [END], shared_length)
        return self.add(prompt, max_tokens, logits=True, boundaries=boundaries, shared_length=shared_length, **options)

    def turn(self, *arguments, **options):
        turn = self.send(*arguments, **options)
        self.finish()
        return turn

    def type(self, prompt, *, whole=False, **options):
        self.prefetch(
            prompt if whole else prompt[:-7], whole=whole, boundaries=message_boundaries(prompt, [END], 0), **options
        )
        self.finish()


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("model"), getattr(request, "param", "qwen3_5_text"))
    return folder


@pytest.fixture
def oracle(model):
    return Oracle(open_runner(model, "int8", threads=1))


def chat(replica, exchanges=9, seed=0, **options):
    """Ends with a user's message."""
    rng = random.Random(seed)
    messages = [words(rng, 100), words(rng, 40)]
    for _ in range(exchanges):
        messages += [replica.turn(render(messages), 30, **options).tokens[10:], words(rng, 40)]
    replica.turn(render(messages), **options)
    return messages


def assert_resumes(replica, oracle, prompt, known, **options):
    turn = replica.turn(prompt, **options)
    oracle.check(prompt, turn)
    assert known - PAGE - len(OPEN_REPLY + OPEN_REASONING) <= turn.cached <= known


def test_a_follow_up_computes_no_known_token_again(model, oracle):
    replica, prompt = Replica(model), render([[20] * 50, [21] * 30])
    prompt += replica.turn(prompt, 40).tokens
    oracle.check([*prompt, 30], turn := replica.turn([*prompt, 30]))
    assert turn.cached == len(prompt) - 1


@pytest.mark.parametrize("back", [1, 3, 8])
def test_an_edit_resumes_within_a_page_of_its_message(model, oracle, back):
    messages = chat(replica := Replica(model))
    earlier = messages[: 1 - 2 * back]
    assert_resumes(replica, oracle, render([*earlier, [4] * 9]), len(render(earlier)) - 2)


def test_a_regenerate_a_dropped_reasoning_and_a_new_chat_resume_within_a_page(model, oracle):
    messages = chat(replica := Replica(model), 2)
    assert_resumes(replica, oracle, prompt := render(messages), len(prompt) - 1)
    assert_resumes(replica, oracle, render([*messages, [4], [4]]), len(prompt) - 2)
    assert_resumes(replica, oracle, render([messages[0], [4] * 9]), 107, session="another")
    assert_resumes(replica, oracle, render([messages[0], [6] * 9]), 107, session=NO_SESSION)


def test_identities_share_only_the_servers_system_prompt(model):
    replica, prompt = Replica(model), render([[20] * 70, [21] * 70])
    replica.turn(prompt, shared_length=74)
    assert replica.turn(prompt, shared_length=74, owner=b"other", session="t").cached == 64
    assert replica.turn(prompt, owner=b"third", session="u").cached == 0


@pytest.mark.parametrize("is_started_before", [False, True])
def test_a_restarted_server_and_another_replica_resume_from_disk(model, oracle, tmp_path, is_started_before):
    second = Replica(model, tmp_path) if is_started_before else None
    messages = chat(first := Replica(model, tmp_path), 2)
    first.engine.close()
    second = second or Replica(model, tmp_path)
    assert_resumes(second, oracle, render([*messages, [4], [4]]), len(render(messages)) - 2)
    assert second.cache.saved_states.usage()[2].hits == 1


def test_a_damaged_saved_state_costs_only_time(model, oracle, tmp_path):
    messages = chat(first := Replica(model, tmp_path), 1)
    first.engine.close()
    for path in first.cache.saved_states.tiers._files.folder.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    oracle.check(render(messages), turn := Replica(model, tmp_path).turn(render(messages)))
    assert turn.cached == 0


def test_states_keep_to_their_budget_and_come_back_from_host_memory(model, oracle):
    messages = chat(replica := Replica(model, host=20, states=6), 1)
    chat(replica, 4, seed=1, session="other")
    assert_resumes(replica, oracle, render(messages), len(render(messages)) - 1)
    device, host, _ = replica.cache.saved_states.usage()
    assert device.pages <= 6 and host.hits == 1


def test_reading_ahead_still_saves_states_once_a_long_chat_has_filled_the_pool(model, oracle):
    replica = Replica(model, states=6)
    replica.engine.set_attached("s", True)
    messages = [*chat(replica, 5), [22] * 100]
    prompt = render([*messages, [23] * 70])
    replica.prefetch(prompt[:-76], purpose="background", boundaries=message_boundaries(prompt, [END], 0))
    replica.finish()
    assert replica.turn(prompt).cached == len(prompt) - 76
    assert_resumes(replica, oracle, render([*messages, [24] * 9]), len(prompt) - 76)


def test_deleting_a_session_removes_its_states_from_every_tier(model, tmp_path):
    chat(replica := Replica(model, tmp_path, host=8, states=6), 3)
    done = replica.engine.forget("s")
    replica.finish()
    done.result()
    assert [use.pages for use in replica.cache.saved_states.usage()] == [0, 0, 0]
    assert not [path for path in (tmp_path / "kv").rglob("*") if path.is_file()]


def test_typed_text_survives_a_pause_and_a_backspace_and_stays_private(model, oracle, tmp_path):
    replica, system, text = Replica(model, tmp_path), [20] * 70, words(random.Random(0), 60)
    replica.engine.set_attached("s", True)
    for typed, whole in [(text[:50], False), (text[:50], True), (text[:53], False), ([*text[:53], 4, 4], False)]:
        replica.type(render([system, typed]), whole=whole)
    assert replica.cache.saved_states.usage()[2].pages == 0
    prompt = render([system, text])
    oracle.check(prompt, turn := replica.turn(prompt))
    assert turn.cached == len(render([system, text[:53]])) - 7
    assert_resumes(replica, oracle, render([system, [4]]), 77, session="another")  # saved while it was being typed

    replica.type(render([[21] * 70, text]))
    replica.engine.set_attached("s", False)
    assert replica.turn(render([[21] * 70, text])).cached == 0


@pytest.mark.parametrize("states", [4, 32])
def test_a_hybrid_can_draft_for_another(model, oracle, states):
    """The draft is the same model at four bits, so it is often right and often wrong."""
    runner = open_runner(model, "int4", threads=1)
    cache = runner.open_cache(2 * states * runner.state_bytes)
    replica = Replica(model, proposers=[DraftModel(runner, cache, 1024, VOCABULARY, 0.01)])
    prompt = render([[20] * 70, [21] * 30])
    oracle.check(prompt, turn := replica.turn(prompt, 80))
    assert 20 < turn.counts.accepted < turn.counts.proposed
    assert cache.saved_states.held == 0


def test_beams_and_prompt_scores_equal_those_of_a_cold_cache(model):
    warm, prompt = Replica(model), render([[20] * 70, [21] * 30])
    warm.turn(prompt)
    results = []
    for replica in (warm, Replica(model)):
        search = replica.turn(prompt, 40, search=BeamSearch(3, 1.0))
        scores = replica.turn(prompt, 0, score_prompt=SamplingParams(logprobs=0), hidden_length=70).prompt_choices
        results.append((search.tokens, {position: choice.logprob for position, choice in scores.items()}))
        assert replica.cache.saved_states.held == 0
    assert results[0] == results[1] and len(results[0][1]) == len(prompt) - 71


@pytest.mark.parametrize(
    ("model", "seed", "states"),
    [("qwen3_5_text", *each) for each in enumerate([4, 5, 8, 32, 32])]
    + [("qwen4_moe_text", *each) for each in enumerate([5, 32])],  # its states also hold an indexer's and n-grams'
    indirect=["model"],
)
def test_any_mix_of_edits_cancels_typing_evictions_and_restarts_equals_cold(model, oracle, tmp_path, seed, states):
    rng, accepted, cached = random.Random(seed), 0, 0

    def start():
        return Replica(model, tmp_path, 3, tokens=640, states=states, proposers=[HalfRight(oracle, rng)])

    replica, system = start(), words(rng, 45)
    chats = {session: [system] for session in ("a", "b", "c", NO_SESSION)}
    for _ in range(20):
        running = []
        for session in rng.sample(list(chats), rng.randint(1, 4)):
            messages = chats[session]
            if rng.random() < 0.4 or len(messages) > 8:
                del messages[rng.randrange(1, len(messages) + 1, 2) :]
            messages.append(words(rng, rng.randint(1, 45)))
            for _ in range(rng.choice([0, 0, 3]) if session else 0):
                typed = messages[-1][: rng.randint(0, 50)] + words(rng, rng.randrange(2))
                replica.type(render([*messages[:-1], typed]), whole=rng.random() < 0.5, session=session)
            prompt = render(messages)
            running.append((messages, prompt, replica.send(prompt, rng.randint(1, 30), session=session)))
        for _ in range(rng.randrange(6)):
            replica.step()
        if rng.random() < 0.5:
            rng.choice(running)[2].criterion.interrupt()
        replica.finish()
        for messages, prompt, turn in running:
            oracle.check(prompt, turn)
            messages.append(turn.tokens[rng.randrange(3) :])
            accepted, cached = accepted + turn.counts.accepted, cached + turn.cached
        assert replica.cache.saved_states.held == replica.cache.allocated == 0
        if rng.random() < 0.15:
            replica.engine.close()
            replica = start()
    assert cached and (accepted or states < 8)


@pytest.mark.parametrize("steps", [0, 1])
def test_prompts_that_arrive_together_compute_their_common_start_once(model, oracle, steps):
    replica, common = Replica(model), words(random.Random(0), 330)
    prompts = [[*common, *[20 + number] * 40] for number in range(3)]
    turns = [replica.send(prompts[0], 20, session="0")]
    for _ in range(steps):
        replica.step()
    turns += [replica.send(prompts[number], session=str(number)) for number in (1, 2)]
    replica.finish()
    assert [turn.cached for turn in turns] == [0, 320, 320]
    for prompt, turn in zip(prompts, turns, strict=True):
        oracle.check(prompt, turn)
    assert (replica.cache.allocated, replica.cache.saved_states.held) == (0, 0)
