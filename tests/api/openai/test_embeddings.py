"""`POST /v1/embeddings`, against sentence-transformers itself."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack

import numpy as np
import pytest
import torch
from openai import AsyncOpenAI
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import BertConfig, BertModel

from tests.support.servers import REPOSITORY, scrape
from tests.support.tokenizers import byte_level, for_transformers
from tests.support.wire import Wire

REAL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A flamingo stands on one leg.", "", "  Über 日本語 🦩 [SEP] ", "word " * 700, "Hi"]
CUT = {"truncate": True}


@pytest.fixture
async def serve(start_tiny):
    async with AsyncExitStack() as clients:

        async def start(*names):
            server = await start_tiny(allow_model=list(map(str, names)))
            client = AsyncOpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused", max_retries=0)
            return server, await clients.enter_async_context(client)

        yield start


def vectors_of(response):
    return np.array([entry.embedding for entry in response.data])


def save_tiny(folder, pooling, after=(), include_prompt=True, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=340, max_position_embeddings=64, **sizes)).save_pretrained(folder / "base")
    tokenizer = for_transformers(byte_level(340))
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, None
    tokenizer.save_pretrained(folder / "base")
    steps = [modules.Transformer(str(folder / "base")), modules.Pooling(32, pooling, include_prompt), *after]
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder / "model"))
    return folder / "model"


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
    server, client = await serve("sentence-transformers/*")
    response = await client.embeddings.create(model=REAL, input=TEXTS, extra_body=CUT)  # which asks for base64
    np.testing.assert_allclose(vectors_of(response), SentenceTransformer(REAL, device="cpu").encode(TEXTS), atol=1e-5)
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


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_every_pooling_mode_a_dense_layer_and_prompts(serve, tmp_path, include_prompt):
    modes, prompts = modules.Pooling.POOLING_MODES, {"query": "query: ", "document": "passage of text: "}
    after = [modules.Dense(32 * len(modes), 16), modules.Normalize()]
    folder = save_tiny(tmp_path, modes, after, include_prompt, prompts=prompts, default_prompt_name="document")
    _, client = await serve(folder)
    texts, library = [text for text in TEXTS if text], SentenceTransformer(str(folder), device="cpu")
    for name in (None, "query"):
        response = await client.embeddings.create(
            model=str(folder), input=texts, extra_body=CUT | {"prompt_name": name}
        )
        np.testing.assert_allclose(vectors_of(response), library.encode(texts, prompt_name=name), atol=1e-4)


async def test_bad_requests_name_their_cause(serve, tmp_path, tiny_llama):
    folder = save_tiny(tmp_path, "cls")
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
