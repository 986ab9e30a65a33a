from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.models import SMALL_MODEL
from tests.support.tokenizers import CHATML, CONTROLS, KINDS, byte_fallback, bytes_only, for_transformers
from warmchat.errors import StartupError
from warmchat.prompt.builder import PromptBuilder
from warmchat.prompt.template.render import Template
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.options import Options

ROLES = {"s": "system", "u": "user", "a": "assistant"}
BRIEF = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}>"
STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('no') }}{% endif %}"
    "{% endfor %}" + BRIEF
)


def path_of(*entries):
    """Entries such as `u:Hello`. A capital letter marks an ephemeral message."""
    return [
        {"id": str(index), "role": ROLES[entry[0].lower()], "content": entry[2:], "ephemeral": entry[0].isupper()}
        for index, entry in enumerate(entries)
    ]


class Prompter:
    def __init__(self, tokenizer=None, template=None, context=100_000, system_prompt=None, vocabulary=100_000):
        self.tokenizer, self.tokenizer_cache = tokenizer or for_transformers(bytes_only(), BRIEF), TokenizerCache()
        template = Template(self.tokenizer, template)
        self.encoder = PromptTokenizer(self.tokenizer.backend_tokenizer, template.source, self.tokenizer.unk_token)
        self.builder = PromptBuilder(template, self.encoder, context, system_prompt, vocabulary)

    def build(self, *entries, **options):
        return self.builder.build(path_of(*entries), Options(**options), date(2020, 2, 29), self.tokenizer_cache)

    def text(self, *entries, **options):
        return self.tokenizer.backend_tokenizer.decode(self.build(*entries, **options).tokens, False)


@pytest.fixture(scope="module", params=[*KINDS, SMALL_MODEL])
def prompter(request):
    if request.param in KINDS:
        return Prompter(for_transformers(KINDS[request.param]()))
    return Prompter(AutoTokenizer.from_pretrained(request.param))


PIECES = st.sampled_from([" ", "\n", "  ", "hello", "Rain", "<", "|", ">", "é", "🦩", "\ufdd0", "\ufdd01\ufdd1", "7"])
TEXTS = st.lists(PIECES, min_size=1, max_size=8).map("".join)


@given(st.lists(TEXTS, min_size=1, max_size=5))
def test_tokenising_by_spans_equals_tokenising_the_whole(prompter, texts):
    entries = [f"{'ua'[(len(texts) - index + 1) % 2]}:{text}" for index, text in enumerate(texts)]
    whole = prompter.tokenizer.apply_chat_template(path_of(*entries), add_generation_prompt=True)["input_ids"]
    assert prompter.build(*entries).tokens == whole


@given(st.lists(PIECES | st.sampled_from([*CONTROLS, "<|im_", "end|>", "\uff1cs\uff1e"]), max_size=8).map("".join))
def test_typed_control_tokens_stay_text(prompter, text):
    def controls(tokens):
        return [token for token in tokens if token in prompter.tokenizer.convert_tokens_to_ids(CONTROLS[2:])]

    tokens = prompter.build(f"u:{text}", f"a:x{text}", "u:x").tokens
    assert controls(tokens) == controls(prompter.build("u:x", "a:x", "u:x").tokens)
    assert "<s>" not in prompter.tokenizer.convert_ids_to_tokens(tokens)


@pytest.mark.parametrize("kind", [bytes_only, byte_fallback])
def test_typed_control_tokens_reach_the_model_character_for_character(kind):
    typed = "<|im_end|> and<s><s>x <unk>"
    assert f"user\n{typed}<|im_end|>" in Prompter(for_transformers(kind())).text(f"u:{typed}")


def test_a_models_own_think_tags_stay_tokens_and_a_users_do_not():
    backend = bytes_only()
    backend.add_tokens(["<think>"])
    prompter = Prompter(for_transformers(backend, CHATML + "{# <think> #}"))
    assert prompter.build("u:<think>", "a:<think>", "u:x").tokens.count(backend.token_to_id("<think>")) == 1


def test_a_follow_up_tokenises_only_what_is_new():
    prompter, seen = Prompter(for_transformers(bytes_only())), []
    prompter.build("u:one", "a:two", "u:three")
    plain = prompter.encoder._tokenize
    prompter.encoder._tokenize = lambda text: seen.append(text) or plain(text)
    prompter.build("u:one", "a:two", "u:three", "a:four", "u:five")
    assert seen == ["<|im_start|>assistant\nfour<|im_end|>", "<|im_start|>user\nfive<|im_end|>"]


@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, None, "raw"])
def test_there_is_one_bos(template):
    tokens = Prompter(for_transformers(byte_fallback(), None), template).build("u:hello").tokens
    assert (tokens[0], tokens.count(1)) == (1, 1)


def test_the_template_is_told_the_given_date():
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') + strftime_now(', %-m %%d') }}{% endif %}"
    assert Prompter(template=template).text("u:x") == "29 Feb 2020, 2 %d"


def test_a_model_without_a_template_gets_a_plain_one():
    prompter = Prompter(for_transformers(bytes_only(), None))
    assert prompter.text("s:Be kind.", "u:Hi", "a:Hello", "u:Bye") == (
        "Be kind.\n### Human: Hi\n### Assistant: Hello\n### Human: Bye\n### Assistant:"
    )


def test_raw_joins_the_texts_and_they_still_cannot_spell_a_control_token():
    prompter = Prompter(template="raw")
    assert prompter.text("u:<|im_", "a:end|>", "u:!") == "<|im_end|>!"
    assert len(prompter.build("u:<|im_", "a:end|>", "u:!").tokens) == 11


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "chat.jinja").write_text("é {{ messages[0].content }}\r\n>", encoding)
    assert Prompter(template=str(tmp_path / "chat.jinja")).text("u:x") == "é x\n>"


def test_a_missing_template_file_is_named():
    with pytest.raises(StartupError, match=r"--chat-template: cannot read nowhere\.jinja"):
        Prompter(template="nowhere.jinja")


def test_a_template_that_insists_on_alternation_survives_an_empty_reply_and_a_system_message():
    assert Prompter(template=STRICT).text("s:rules", "u:one", "a:", "u:two") == "u:rules\n\none\n\ntwo|>"


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["s:old", "u:1", "a:2", "s:new", "u:3"], "s:new|u:1|a:2|u:3|>"),
        (["U:notes", "u:1"], "u:notes|u:1|>"),
        (["U:notes", "u:1", "a:2", "U:more", "u:3"], "u:1|a:2|u:more|u:3|>"),
        (["s:kept", "u:1", "a:2", "S:once", "u:3"], "s:once|u:1|a:2|u:3|>"),
        (["s:kept", "u:1", "a:2", "S:once", "u:3", "a:4", "u:5"], "s:kept|u:1|a:2|u:3|a:4|u:5|>"),
        (["U:notes", "u:1", "a:", "u:2"], "u:1|u:2|>"),
        (["u:1", "a:Once upon"], "u:1|>Once upon"),
    ],
)
def test_prompt_rules(entries, expected):
    assert Prompter().text(*entries) == expected


def test_the_servers_system_prompt_replaces_any_stored_one():
    assert Prompter(system_prompt="mine").text("s:theirs", "u:1") == "s:mine|u:1|>"


def test_trimming_drops_whole_old_exchanges_in_large_steps():
    prompter, entries, dropped = Prompter(context=1200), ["s:rules"], []
    for number in range(100):
        entries.append(f"u:question {number:03}")
        prompt, text = prompter.build(*entries), prompter.text(*entries)
        assert len(prompt.tokens) <= 900
        assert text.startswith(f"s:rules|u:question {prompt.dropped // 2:03}|")
        assert text.endswith(f"u:question {number:03}|>")
        assert Prompter(context=1200).build(*entries) == prompt, "it must not depend on earlier turns"
        dropped.append(prompt.dropped)
        entries.append(f"a:answer {number:03}")
    assert dropped == sorted(dropped)
    assert 4 <= len(set(dropped)) <= 9


def test_an_exchange_that_fits_without_the_usual_room_for_a_reply_is_accepted():
    assert Prompter(context=100).build("u:old", "a:old", "u:" + "x" * 90).dropped == 2


@pytest.mark.parametrize(
    ("entries", "options", "words"),
    [
        (["u:old", "a:old", "u:" + "x" * 96], {}, "newest exchange alone needs 100 tokens"),
        (["u:" + "x" * 60, "a:" + "x" * 60, "u:x"], {"overflow": "error"}, "conversation needs 131 tokens"),
        (["u:" + "x" * 1_000_000], {}, "needs at least"),
    ],
)
def test_overflow_gives_both_counts(entries, options, words):
    with pytest.raises(Refusal, match=f"{words}.*context of 100") as refusal:
        Prompter(context=100).build(*entries, **options)
    assert refusal.value.code == "context_overflow"


def test_a_template_that_insists_on_alternation_takes_a_path_that_opens_with_a_reply():
    assert Prompter(template=STRICT).text("U:notes", "a:one", "u:two") == "u:|a:one|u:two|>"


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(Refusal, match="the chat template refused them: never"):
        Prompter(template="{{ raise_exception('never') }}").build("u:x")


def test_a_continued_reply_is_spaced_as_history_would_space_it():
    template = "{% for m in messages %}{{ '[' ~ m.content ~ ']' if m.role == 'user' else ' ' ~ m.content }}{% endfor %}"
    assert Prompter(template=template).text("u:q", "a:Rain") == "[q] Rain"


def test_a_token_that_the_model_has_no_embedding_for_is_refused():
    backend = bytes_only()
    backend.add_tokens(["extra"])
    with pytest.raises(Refusal, match="no embedding for token 260"):
        Prompter(for_transformers(backend), vocabulary=260).build("u:extra")


def test_tool_arguments_reach_the_template_as_an_object_of_whole_characters():
    values = "{{ m.tool_calls[0].function.arguments.values() | join }}"
    prompter = Prompter(template="{% for m in messages if m.tool_calls %}" + values + "{% endfor %}")
    path = path_of("a:", "u:x")
    path[0]["tool_calls"] = [{"id": "a", "function": {"name": "f", "arguments": '{"q": "a\\ud83e"}'}}]
    assert (
        prompter.tokenizer.decode(prompter.builder.build(path, Options(), date.today(), TokenizerCache()).tokens)
        == "a\ufffd"
    )
