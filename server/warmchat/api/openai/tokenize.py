"""`POST /v1/tokenize`, for a text or for the prompt of a Chat Completions request."""

from typing import Any

from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import invalid, renaming_fields
from warmchat.api.common.fields import RequestFields
from warmchat.api.openai.chat import parse_request
from warmchat.engine.placeholders import PlaceholderEmbeddings
from warmchat.serving.generator import Generator
from warmchat.sessions.completions import build_prompt


async def tokenize(api_call: ApiCall, generator: Generator) -> dict[str, Any]:
    request, backend = RequestFields(api_call.body), api_call.backend
    is_secret = False
    if api_call.body.get("messages") is not None:
        completion_request, names, _ = await parse_request(api_call, request, generator.model)
        with renaming_fields(names):
            prompt = await build_prompt(backend.services, generator, completion_request)
        tokens = list(map(PlaceholderEmbeddings(prompt.tokens, prompt.placeholders).token, prompt.tokens))
        is_secret = backend.settings.has_system_prompt(completion_request.options.assistant)
    else:
        texts = [text for name in ("prompt", "content", "text") if (text := request.take(name, str)) is not None]
        if len(texts) != 1:
            raise invalid("prompt", "expected either a prompt or messages")
        as_prompt = request.take("add_special_tokens", bool) or False
        tokens = await generator.inputs.tokenize(api_call.owner, texts[0], as_prompt=as_prompt)
    return {"count": len(tokens), "max_model_len": generator.model.context, "tokens": None if is_secret else tokens}
