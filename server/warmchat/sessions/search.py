"""Searches one identity's titles and messages, the most recently used sessions first."""

import bisect
import operator
from dataclasses import dataclass, replace
from functools import partial, reduce

from warmchat.protocol.errors import Refusal
from warmchat.sessions.services import Services
from warmchat.store.interface import Matches, SessionKey, Store, Summary
from warmchat.store.words import folded, searched_text, words_in

MAX_QUERY_CHARACTERS, MAX_WORDS = 256, 16
FILTERED_PAGE = 200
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


async def best_message(store: Store, key: SessionKey, words: list[str], matches: Matches) -> str | None:
    """If the session's messages together have all the words: the one with most of them, or else the lowest id."""
    found, ranks = 0, []
    while True:
        found = reduce(operator.or_, matches.masks.values(), found)
        if matches.masks:
            ranks.append(min((-mask.bit_count(), name) for name, mask in matches.masks.items()))
        if matches.rest is None:
            return min(ranks)[1] if found.bit_count() == len(words) else None
        matches = await store.scan_rest(key, words, matches.rest)


async def latest(
    store: Store, owner: str, before: tuple[float, str] | None, limit: int, assistant: str | None
) -> list[Summary]:
    """The sessions that were last used `before` that time and id. With `assistant`, only those begun with it."""
    if assistant is None:
        return await store.summaries(owner, before, limit)
    found: list[Summary] = []
    while len(found) < limit and (page := await store.summaries(owner, before, max(limit, FILTERED_PAGE))):
        found += [each for each in page if each.assistant == assistant]
        before = page[-1].updated, page[-1].id
    return found[:limit]


async def search(
    services: Services,
    owner: str,
    words: list[str],
    before: tuple[float, str] | None,
    limit: int,
    assistant: str | None = None,
) -> list[Hit]:
    """A session matches if its title has all the words, or if its messages together do. See `latest` for the rest."""
    hits: list[Hit] = []
    async with services.quota.searches.of(owner):
        while len(hits) < limit and (scanned := await services.store.scan(owner, before, words)):
            before = scanned[-1].updated, scanned[-1].id
            for each in scanned:
                key, title = SessionKey(owner, each.id), folded(each.title)
                message = await best_message(services.store, key, words, each.matches)
                is_match = message or all(word in title for word in words)
                hit = await _hit(services, key, each.updated, message, words) if is_match else None
                if hit and assistant in (None, hit.summary.assistant):
                    hits.append(hit)
                if len(hits) == limit:
                    break
    return hits


async def _hit(services: Services, key: SessionKey, updated: float, name: str | None, words: list[str]) -> Hit | None:
    if not (summary := await services.store.summary(key)):
        return None
    summary = replace(summary, updated=updated)  # which the next page starts from
    if not (name and (message := await services.store.message(key, name))):
        return Hit(summary, summary.title, None)
    text = searched_text(message)
    snippet = partial(snippet_of, text, words)
    return Hit(
        summary,
        snippet() if len(text) < INLINE_CHARACTERS else await services.workers.run(key.owner, snippet),
        message["id"],
    )
