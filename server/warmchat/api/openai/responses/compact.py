"""`POST /v1/responses/compact`."""

import itertools
import secrets
import time
from contextlib import nullcontext
from typing import Any

from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import invalid, renaming_fields
from warmchat.api.common.fields import RequestFields
from warmchat.api.openai.responses.compaction_item import compaction_item
from warmchat.api.openai.responses.create import conversation_path, parsed_request, read_inputs
from warmchat.api.openai.responses.events import usage_fields
from warmchat.api.openai.responses.store import ResponseStore
from warmchat.cache.types import NO_SESSION
from warmchat.prompt.history import SYNTHETIC_ID
from warmchat.prompt.summaries import summary_messages
from warmchat.protocol.messages import Message
from warmchat.serving.generator import Generator
from warmchat.serving.input_processor import ConversationCache
from warmchat.serving.summariser import Summariser
from warmchat.serving.usage import total_usage
from warmchat.sessions.completions import resolve_options


def _open_question(path: list[Message]) -> list[Message]:
    """The user's last message, unless it has had its answer."""
    if path[-1]["role"] == "assistant" and "tool_calls" not in path[-1]:
        return []
    return [message for message in path if message["role"] == "user"][-1:]


async def compact(api_call: ApiCall, generator: Generator) -> dict[str, Any]:
    backend, owner, fields = api_call.backend, api_call.owner, RequestFields(api_call.body)
    fields.require("model", str)
    store, services = ResponseStore(backend, owner), backend.services
    async with store.continuing(fields.take("previous_response_id", str)) as history:
        request = await parsed_request(backend, generator, owner, fields, history)
        path = conversation_path(request, history, (await read_inputs(request, store, services, owner)).messages)
        if all(message["role"] == "system" for message in path):
            raise invalid("input", "there is nothing to compact")

        session = store.cache_name(history.last_stored) if history.last_stored else NO_SESSION
        with renaming_fields(request.names | {"content": "input", "messages": "input"}), services.quota.request(owner):
            options, cache = await resolve_options(services, generator, request.options), ConversationCache()
            summariser = Summariser(lambda: nullcontext(generator), owner, session, options, history.today, cache)
            try:
                summary = await summariser.write(await generator.inputs.plan_whole_summary(owner, path, options, cache))
            finally:
                if history.last_stored:
                    services.tasks.spawn(store.forget_if_unstored(history.last_stored))

    leading = itertools.takewhile(lambda message: message["role"] == "system", path)
    kept = [message for message in leading if message["id"] != SYNTHETIC_ID]  # `instructions` are never inherited
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [compaction_item([*kept, *summary_messages(summary), *_open_question(path)])],
        "usage": usage_fields(total_usage(summariser.usages)),
    }
