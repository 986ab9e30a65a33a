"""Searches one identity's titles and messages, the most recently used sessions first."""

import bisect
from dataclasses import dataclass, replace
from functools import partial

from warmchat.protocol.errors import Refusal
from warmchat.sessions.services import Services
from warmchat.store.interface import Scanned, SessionKey, Summary
from warmchat.store.words import folded, searched_text, words_in

MAX_QUERY_CHARACTERS, MAX_WORDS = 256, 16
BEFORE, SNIPPET_CHARACTERS = 30, 160
INLINE_CHARACTERS = 4000  # a longer message's snippet is found on a worker


@dataclass(frozen=True, slots=True)
class Hit:
    summary: Summary
    snippet: str
    message: str | None  # the id of the message that the snippet is from, unless it is the title


def query_words(query: str) -> list[str]:
    if len(query) > MAX_QUERY_CHARACTERS or len(words := words_in(query)) > MAX_WORDS:
        raise Refusal(
            "invalid", f"q: expected at most {MAX_QUERY_CHARACTERS} characters and {MAX_WORDS} words", field="q"
        )
    return words


def snippet_of(text: str, words: list[str]) -> str:
    """The text around the first of the words, on one line."""
    whole = folded(text)
    found = min((place for word in words if (place := whole.find(word)) >= 0), default=0)
    if not text.isascii():  # folding has changed its length
        found = bisect.bisect_left(range(len(text)), found, key=lambda end: len(folded(text[:end])))
    start = max(0, found - BEFORE)
    if start and (space := text.find(" ", start, found)) >= 0:
        start = space + 1
    end = start + SNIPPET_CHARACTERS
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))


def _matching(scanned: list[Scanned], words: list[str]) -> list[Scanned]:
    def has_all(title: str) -> bool:
        return all(word in title for word in words)

    return [each for each in scanned if each.message or has_all(folded(each.title))]


async def search(
    services: Services, owner: str, words: list[str], before: tuple[float, str] | None, limit: int
) -> list[Hit]:
    """A session matches if its title has all the words, or if its messages together do."""
    hits: list[Hit] = []
    async with services.quota.searches.of(owner):
        while len(hits) < limit and (scanned := await services.store.scan(owner, before, words)):
            before = scanned[-1].updated, scanned[-1].id
            for each in _matching(scanned, words):
                if len(hits) < limit and (hit := await _hit(services, SessionKey(owner, each.id), each, words)):
                    hits.append(hit)
    return hits


async def _hit(services: Services, key: SessionKey, scanned: Scanned, words: list[str]) -> Hit | None:
    if not (summary := await services.store.summary(key)):
        return None
    summary = replace(summary, updated=scanned.updated)  # which the next page starts from
    if not (scanned.message and (message := await services.store.message(key, scanned.message))):
        return Hit(summary, summary.title, None)
    text = searched_text(message)
    snippet = partial(snippet_of, text, words)
    return Hit(
        summary,
        snippet() if len(text) < INLINE_CHARACTERS else await services.workers.run(key.owner, snippet),
        message["id"],
    )
