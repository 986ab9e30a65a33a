"""`POST /v1/embeddings`, against sentence-transformers itself."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack

import numpy as np
import pytest
from openai import AsyncOpenAI
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.sentence_models import cosines, save_sentence_model
from tests.support.servers import REPOSITORY, scrape
from tests.support.wire import Wire

REAL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A flamingo stands on one leg.", "", "  Über 日本語 🦩 [SEP] ", "word " * 700, "Hi"]
CUT = {"truncate": True}


@pytest.fixture
async def serve(start_tiny):
    async with AsyncExitStack() as clients:

        async def start(*names, **settings):
            server = await start_tiny(allow_model=list(map(str, names)), **settings)
            client = AsyncOpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused", max_retries=0)
            return server, await clients.enter_async_context(client)

        yield start


def vectors_of(response):
    return np.array([entry.embedding for entry in response.data])


async def test_the_retrieval_example_sends_the_passages_that_fit_its_question(serve, tmp_path):
    server, _ = await serve(REAL)
    notes = {"birds": "Flamingos are pink.", "tax": "VAT is due in May.", "car": "Tyres wear out.", "tea": "Steep it."}
    for name, text in notes.items():
        (tmp_path / f"{name}.md").write_text(text)
    example = [sys.executable, REPOSITORY / "examples" / "retrieval.py", tmp_path, "When do I pay my taxes?"]
    flags = ["--url", f"http://127.0.0.1:{server.port}", "--session", "s"]
    await asyncio.to_thread(subprocess.run, example + flags, check=True)
    _, passages, question, reply = (await server.stored("s")).messages
    assert passages["inline"] and passages["content"].startswith("From tax.md:\nVAT")
    assert len(question["metadata"]["sources"]) == 3 and reply["usage"]["completion_tokens"]


async def test_a_real_models_vectors_match_the_librarys(serve):
    server, client = await serve("sentence-transformers/*", precision="auto")
    response = await client.embeddings.create(model=REAL, input=TEXTS, extra_body=CUT)  # which asks for base64
    assert cosines(vectors_of(response), SentenceTransformer(REAL, device="cpu").encode(TEXTS)).min() > 0.999
    short = vectors_of(await client.embeddings.create(model=REAL, input="Hi", dimensions=8, encoding_format="float"))
    whole = vectors_of(response)[-1:, :8]
    np.testing.assert_allclose(short, whole / np.linalg.norm(whole), atol=1e-5)
    assert (await scrape(server))[f"embedded_tokens_total {REAL}"] == response.usage.total_tokens + 3

    await client.embeddings.create(model=REAL, input="word " * 254)  # with its two special tokens, it just fits
    refused = await server.http.post("/v1/embeddings", json={"model": REAL, "input": ["Hi", "word " * 255]})
    assert [refused.json()["error"][name] for name in ("code", "param")] == ["context_length_exceeded", "input[1]"]

    listed = {model.id: model.model_extra for model in (await client.models.list()).data}
    assert (listed[REAL]["kind"], listed[REAL]["context_length"], listed[REAL]["loaded"]) == ("embedding", 256, True)
    wire = await Wire.open(server)
    assert REAL not in [choice["name"] for choice in wire.ready["models"]]
    assert "is an embedding model" in (await wire.refused("hi", options={"model": REAL}))["message"]


async def test_float32_gives_the_librarys_own_vectors(serve):
    _, client = await serve(REAL, precision="float32")
    response = await client.embeddings.create(model=REAL, input=TEXTS, extra_body=CUT)
    np.testing.assert_allclose(vectors_of(response), SentenceTransformer(REAL, device="cpu").encode(TEXTS), atol=1e-5)


async def test_a_vector_does_not_depend_on_what_else_is_in_the_request(serve):
    server, client = await serve(REAL, precision="auto")
    texts = [f"Note {index}: " + "tea and cake " * (index % 7) ** 2 for index in range(150)]
    together = vectors_of(await client.embeddings.create(model=REAL, input=texts))
    for index in (0, 6, 64, 149):
        assert (vectors_of(await client.embeddings.create(model=REAL, input=texts[index])) == together[index]).all()
    refused = await server.http.post("/v1/embeddings", json={"model": REAL, "input": [*texts, "word " * 255]})
    assert refused.json()["error"]["param"] == "input[150]"


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_every_pooling_mode_a_dense_layer_and_prompts(serve, tmp_path, include_prompt):
    modes, prompts = modules.Pooling.POOLING_MODES, {"query": "query: ", "document": "passage of text: "}
    after = [modules.Dense(32 * len(modes), 16), modules.Normalize()]
    options = {"prompts": prompts, "default_prompt_name": "document"}
    folder = save_sentence_model(tmp_path, modes, after, include_prompt, **options)
    _, client = await serve(folder)
    texts, library = [text for text in TEXTS if text], SentenceTransformer(str(folder), device="cpu")
    for name in (None, "query"):
        response = await client.embeddings.create(
            model=str(folder), input=texts, extra_body=CUT | {"prompt_name": name}
        )
        np.testing.assert_allclose(vectors_of(response), library.encode(texts, prompt_name=name), atol=1e-4)


async def test_bad_requests_name_their_cause(serve, tmp_path, tiny_llama):
    folder = save_sentence_model(tmp_path, "cls")
    server, _ = await serve(folder)
    faults = [
        ({"input": []}, 400, "1 to 2048 strings"),
        ({"input": [[1, 2]]}, 400, "send text"),
        ({"input": ["a", None]}, 400, "input[1]"),
        ({"input": "a", "dimensions": 33}, 400, "1 to 32"),
        ({"input": "a", "prompt_name": "x"}, 400, "no such prompt"),
        ({"input": "a", "model": "text-embedding-3-small"}, 404, str(folder)),
        ({"input": "a", "model": str(tiny_llama[0])}, 400, "no modules.json"),
    ]
    for body, status, words in faults:
        response = await server.http.post("/v1/embeddings", json=body)
        assert response.status_code == status and words in response.json()["error"]["message"], response.text
    assert (await server.http.post("/v1/embeddings", json={"input": "a"})).json()["model"] == str(folder)
