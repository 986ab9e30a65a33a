"""An assistant that answers from a folder of text and Markdown files. One server embeds, stores and generates.

warmchat serve --allow-model sentence-transformers/all-MiniLM-L6-v2
python examples/retrieval.py docs "Which flag sets the port?" "How do I export a chat?"
"""

import argparse
import asyncio
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
from numpy.typing import NDArray

from warmchat.client import Chat, ChatError, connect

SYSTEM = "Answer briefly, from the passages that come before each question. If they do not have the answer, say so."
OPTIONS = {"overflow": "compact", "temperature": 0, "max_tokens": 200}
PASSAGE_CHARACTERS, PASSAGES, EMBEDDED_AT_ONCE = 600, 3, 256


@dataclass(frozen=True)
class Passage:
    source: str
    text: str


def passages_in(folder: Path) -> Iterator[Passage]:
    for file in sorted(each for each in folder.rglob("*") if each.suffix in (".md", ".txt")):
        source, text = str(file.relative_to(folder)), ""
        for line in file.read_text("utf-8-sig", "replace").splitlines(keepends=True):
            if text.strip() and len(text + line) > PASSAGE_CHARACTERS:
                yield Passage(source, text.strip())
                text = ""
            text += line
        if text.strip():
            yield Passage(source, text.strip())


async def embed(http: httpx.AsyncClient, texts: list[str]) -> NDArray[np.float64]:
    """Unit vectors. The request names no model, so it gets the server's only embedding model."""
    rows = []
    for start in range(0, len(texts), EMBEDDED_AT_ONCE):
        # A passage that is one very long line is ranked by its start.
        request = {"input": texts[start : start + EMBEDDED_AT_ONCE], "truncate": True}
        response = await http.post("/v1/embeddings", json=request)
        if response.is_error:
            sys.exit(response.json()["error"]["message"])
        rows += [entry["embedding"] for entry in response.json()["data"]]
    return np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True)


def inert(text: str) -> str:
    """Replace control characters, as the model may write anything and a terminal would act on them."""
    return "".join(each if each.isprintable() or each in "\n\t" else "?" for each in text)


async def answer(chat: Chat, question: str, found: list[Passage]) -> None:
    sources = list(dict.fromkeys(passage.source for passage in found))
    quoted = "\n\n".join(f"From {passage.source}:\n{passage.text}" for passage in found)
    messages = [
        # `inline` leaves the system prompt in place, and `ephemeral` frees the passages' room for the next question.
        {"role": "system", "content": quoted, "inline": True, "ephemeral": True},
        {"role": "user", "content": question, "metadata": {"sources": sources}},
    ]
    reply = await chat.send(messages=messages, options=OPTIONS)
    async for text in reply:
        print(inert(text), end="", flush=True)
    if error := (await reply.result()).get("error"):
        sys.exit(f"the reply failed: {error}")
    print(inert(f"\n  ({', '.join(sources)})"))


async def main() -> None:
    parser = argparse.ArgumentParser(description="Answers questions from a folder of .txt and .md files.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--session", help="go on with this conversation")
    given, token = parser.parse_args(), os.environ.get("WARMCHAT_TOKEN")
    if not (passages := list(passages_in(given.folder))):
        sys.exit(f"{given.folder} has no .txt or .md file with text")

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        connect(given.url, given.session, token=token) as chat,
        httpx.AsyncClient(base_url=given.url, headers=headers, timeout=None, trust_env=False) as http,
    ):
        index = await embed(http, [passage.text for passage in passages])
        if not chat.messages:
            await chat.send(messages=[{"role": "system", "content": SYSTEM}], reply=False)
        for question in given.questions:
            print(f"> {question}")
            similarities = index @ (await embed(http, [question]))[0]
            await answer(chat, question, [passages[place] for place in np.argsort(-similarities)[:PASSAGES]])


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except ChatError as error:
        sys.exit(str(error))
