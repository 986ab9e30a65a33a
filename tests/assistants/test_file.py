"""The file that `--assistants` names."""

import pytest

from warmchat.app import build_app
from warmchat.errors import StartupError
from warmchat.serving.pool.allowed import AllowedModels
from warmchat.settings import Settings

GOOD = '[support]\nsystem = "Grüß dich."\n'


def settings_for(tmp_path, content):
    (path := tmp_path / "assistants.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Settings(assistants=path)


@pytest.mark.parametrize("content", [GOOD, "\ufeff" + GOOD, GOOD.replace("\n", "\r\n")])
def test_it_reads_the_same_as_windows_saves_it(tmp_path, content):
    assert settings_for(tmp_path, content).named_assistants["support"].system == "Grüß dich."


def test_naming_a_model_allows_it(tmp_path):
    allowed = AllowedModels(settings_for(tmp_path, GOOD + 'model = "owner/small"'))
    assert "owner/small" in allowed and allowed.or_default("support") == "owner/small"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "has no assistant"),
        ("[support\n", "not valid TOML.*line 1"),
        (GOOD.encode("utf-16"), "not UTF-8"),
        ('system = "Hi"', r"'system' must come after a line"),
        ('["*"]\nsystem = "Hi"', "a name is"),
        ("[support]", "support.system: Field required"),
        (GOOD + "sytem = 1", "support.sytem: unknown field; did you mean 'system'"),
        (GOOD + "options = { temperature = -1 }", "support.options.temperature"),
        (GOOD + 'options = { model = "m" }', "support.options.model"),
        (GOOD + "options = { prompt_logprobs = 1 }", "support.options: scores"),
        (GOOD + 'client_options = ["max_token"]', "support.client_options.0: .* did you mean 'max_tokens'"),
        (GOOD + 'client_options = ["prompt_logprobs"]', "support.client_options.0: with prompt_logprobs"),
        (GOOD + 'mcp = { orders = "localhost:9000" }', "support.mcp.orders.url"),
        (GOOD + 'mcp = { a = { url = "http://a", token_env = "UNSET_1" } }', "support.mcp.a.token_env: .* UNSET_1"),
        (GOOD + 'confirm = ["refund"]', "support.confirm"),
        (GOOD + "tokens_per_day = 0", "support.tokens_per_day"),
    ],
)
def test_a_fault_stops_the_start_and_is_named(tmp_path, content, words):
    with pytest.raises(StartupError, match=f"--assistants: .*{words}"):
        build_app(settings_for(tmp_path, content), None)
