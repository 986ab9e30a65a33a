"""Translates the fields that every dialect takes into native options."""

from collections.abc import Collection
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.common.errors import invalid, renaming_fields
from warmchat.api.common.fields import RequestFields
from warmchat.prompt.template.thinking import SWITCH
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel

# Accepted in silence: they concern billing, tracing, caching and loading, and never change the result.
IGNORED_FIELDS = frozenset(
    {"model", "user", "metadata", "safety_identifier", "service_tier", "stream_options", "storage_routing"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "client_metadata"}
    | {"cache_prompt", "keep_alive", "num_ctx"}
)
# Native options that a request may give under the same name. Many are also OpenAI's names.
PASSED_THROUGH = (
    *("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias", "max_tokens"),
    *("parallel_tool_calls", "top_k", "min_p", "min_tokens", "stop_token_ids", "repetition_penalty", "bad_words"),
    *("word_bias", "soft_prompt", "beams", "length_penalty", "draft_tokens", "template_args", "json_schema"),
)
OTHER_NAMES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens", "max_completion_tokens"), "max_tokens"),
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "guided_json": "json_schema",
    "chat_template_kwargs": "template_args",
}
# Other servers' fields that would change the answer, each with the values that switch it off.
REFUSED_FIELDS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("grammar", "guided_regex", "guided_choice", "guided_grammar", "chat_template"), ("",)),
    **dict.fromkeys(("structured_outputs", "lora", "allowed_token_ids", "truncate_prompt_tokens"), ([], {})),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "continue_final_message", "logits", "prompt_logits"), (False,)),
    **dict.fromkeys(("typical_p", "best_of", "add_generation_prompt"), (1,)),
    "prompt_logprobs": (),
}


class OptionTranslator:
    """Collects native options, with the request field that each came from, for error messages."""

    def __init__(self, request: RequestFields, backend: Backend, model: LoadedModel) -> None:
        self._request, self._backend, self._template = request, backend, model.prompts.template
        self._given: dict[str, Any] = {"overflow": "error"}
        self.names = {"options": ""}
        self.loose = {"tools", "json_schema"}  # see `with_loose_schemas`
        if isinstance(name := request.any("model"), str) and name in backend.settings.named_assistants:
            self.put("assistant", name, "model")
        ollama_options = request.nested_object("options")
        for fields in (ollama_options, request):
            for name in (*PASSED_THROUGH, *OTHER_NAMES):
                self.put(OTHER_NAMES.get(name, name), fields.any(name), fields.name(name))
        self._finish(ollama_options, ())
        self._keep_known_template_arguments()
        if (is_on := request.take(SWITCH, bool)) is not None:
            self.think(is_on)
        match request.any("think"):  # Ollama's
            case bool(is_on):
                self.think(is_on)
            case str(effort):
                self.effort(effort)

    def put(self, option: str, value: Any, field: str) -> None:
        if value is not None:
            self._given[option], self.names[f"options.{option}"] = value, field

    def think(self, is_on: bool) -> None:
        self._add_template_arguments(self._template.thinking.for_switch(is_on))

    def effort(self, effort: str | None) -> None:
        if effort is not None:
            self._add_template_arguments(self._template.thinking.for_effort(effort))

    def finish(self, ignored: Collection[str] = (), refused: Collection[str] = ()) -> Options:
        """Call it once every field that the dialect knows has been read."""
        for name in refused:
            self._request.refuse_unless(name, [])
        self._finish(self._request, ignored)
        given = self._given
        if given.get("top_p") == 0:  # which leaves only the likeliest token
            given |= {"top_p": 1, "top_k": 1}
        if given.get("top_k") == -1:
            given["top_k"] = 0
        if given.get("max_tokens") in (-1, -2):  # llama.cpp's and Ollama's "no limit" and "fill the context"
            del given["max_tokens"]
        if given.get("tool_choice") not in (None, "auto", "none"):
            given.pop("json_schema", None)  # a forced call has no content for a schema to constrain
        names = {native.removeprefix("options").lstrip("."): field for native, field in self.names.items()}
        with renaming_fields(names):
            return Options.parse(given)

    def _finish(self, fields: RequestFields, ignored: Collection[str]) -> None:
        for name, harmless in REFUSED_FIELDS.items():
            fields.refuse_unless(name, *harmless)
        self._backend.unknown_fields.note(map(fields.name, fields.unread({*IGNORED_FIELDS, *ignored})))

    def _keep_known_template_arguments(self) -> None:
        """One that the template never reads cannot change the answer."""
        arguments, field = self._given.get("template_args", {}), self.names.get("options.template_args", "")
        if not isinstance(arguments, dict):
            raise invalid(field, "expected an object")
        known = {name: value for name, value in arguments.items() if name in self._template.variables}
        self._backend.unknown_fields.note(f"{field}.{name}" for name in arguments.keys() - known.keys() - {SWITCH})
        self._given["template_args"] = known or None
        if isinstance(arguments.get(SWITCH), bool):
            self.think(arguments[SWITCH])

    def _add_template_arguments(self, arguments: dict[str, Any]) -> None:
        """Those that are there already stay as they are."""
        self._given["template_args"] = arguments | (self._given["template_args"] or {}) or None
