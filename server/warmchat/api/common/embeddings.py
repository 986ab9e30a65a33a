"""Embeds a request's texts, for any dialect."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmchat.api.backend import Backend
from warmchat.api.common.endpoint import ApiCall, waited_for
from warmchat.api.common.errors import ApiError, invalid, unsupported
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.foreign_fields import IGNORED_FIELDS
from warmchat.protocol.model import suggestion
from warmchat.serving.embedder import Embedder, TextTooLong

MAX_INPUTS = 2048

Result = TypeVar("Result")
Vector = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Embedded:
    model: str
    vectors: list[Vector]
    tokens: int


def input_texts(given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not 1 <= len(texts) <= MAX_INPUTS:
        raise invalid("input", f"expected a string, or an array of 1 to {MAX_INPUTS} strings")
    if isinstance(texts[0], int | list):  # LangChain sends the ids of OpenAI's tokenizer, unless it is told not to
        raise unsupported("input", "token ids belong to another model's tokenizer: send text")
    if (wrong := next((index for index, text in enumerate(texts) if not isinstance(text, str)), None)) is not None:
        raise invalid(f"input.{wrong}", "expected a string")
    return texts


async def _model_name(backend: Backend, wanted: str | None) -> str:
    """An unknown name gets no other model, as two models' vectors cannot be compared."""
    if wanted and wanted in backend.models.allowed:
        return wanted
    offered = [choice["name"] for choice in await backend.catalogue.choices(embedding=True)]
    if len(offered) == 1 and not wanted:
        return offered[0]
    choices = f"one of {', '.join(offered)}" if offered else "a sentence-transformers model that --allow-model names"
    raise ApiError(404, "model_not_found", f"model: expected {choices}", "model")


def _prompt(embedder: Embedder, name: str | None) -> str:
    modules = embedder.encoder.modules
    if name is not None and name not in modules.prompts:
        raise invalid("prompt_name", f"the model has no such prompt{suggestion(name, modules.prompts)}")
    return modules.default_prompt if name is None else modules.prompts[name]


def _too_long(embedder: Embedder, index: int) -> ApiError:
    reason = f"it is over the model's {embedder.encoder.context} tokens: split it, or set truncate: true"
    return ApiError(400, "context_length_exceeded", f"input.{index}: {reason}", f"input.{index}")


async def for_vectors(api_call: ApiCall, vectors: list[Vector], work: Callable[[], Result]) -> Result:
    """Run something that goes through them all. For one vector, a trip to a worker would take longer than the work."""
    return work() if len(vectors) <= 1 else await api_call.backend.services.workers.run(api_call.owner, work)


def _shortened(vectors: list[Vector], dimensions: int | None, *, normalises: bool) -> list[Vector]:
    cut = [vector[:dimensions] for vector in vectors]
    return [vector / np.float32(np.linalg.norm(vector) or 1) for vector in cut] if normalises else cut


async def embedded(
    api_call: ApiCall, request: RequestFields, texts: list[str], *, may_cut: bool, is_unit: bool = False
) -> Embedded:
    """It reads the fields that the dialect has left. With `is_unit`, every model's vectors have a length of 1."""
    backend, owner = api_call.backend, api_call.owner
    dimensions, prompt_name = request.take("dimensions", int), request.take("prompt_name", str)
    name = await _model_name(backend, request.take("model", str))
    backend.unknown_fields.note(request.unread(IGNORED_FIELDS))
    with backend.services.quota.request(owner), backend.models.claim_embedder(name) as claim:
        embedder = await waited_for(claim)
        if dimensions is not None and not 1 <= dimensions <= embedder.encoder.dimensions:
            raise invalid("dimensions", f"expected 1 to {embedder.encoder.dimensions}")
        prompt = _prompt(embedder, prompt_name)
        try:
            vectors, tokens = await embedder.embed(owner, texts, prompt, may_cut=may_cut) if texts else ([], 0)
        except TextTooLong as error:
            raise _too_long(embedder, error.index) from None
    if dimensions or is_unit:
        shorten = partial(_shortened, vectors, dimensions, normalises=is_unit or embedder.encoder.normalises)
        vectors = await for_vectors(api_call, vectors, shorten)
    return Embedded(name, vectors, tokens)
