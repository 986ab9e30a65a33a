import random

import pytest

from tests.support.wire import Wire
from warmchat.client import ChatError, Sessions
from warmchat.sessions.search import best_message
from warmchat.store.interface import Append, Event, Meta, SessionKey

CHATS = {
    "latin": ["Hello", "Ein Caf\u00e9 an der Stra\u00dfe, with C++ at 100% and a_b."],
    "cjk": ["Hello", "東京で寿司を食べました。한국어를 배워요"],
    "other": ["Hello", "ПРИВЕТ Мир ΟΔΌΣ مَدْرَسَة สวัสดีครับ 🦩 don\u2019t"],
    "split": ["Hello flamingo", "A recipe\x00for soup"],
    "long": ["Hello", "é filler " * 3000 + "the needle is here " + "more " * 100],
}
QUERIES = {
    "latin": ["cafe", "CAFE\u0301", "strasse", "c++", "100%", "a_b", "ｃａｆｅ"],  # noqa: RUF001
    "cjk": ["寿司", "京", "한국어"],
    "other": ["привет", "οδος", "مدرسة", "สวัสดี", "🦩", "don't"],
    "split": ["soup flamingo", "mingo", "recipe\x00"],
    "long": ["needle"],
    None: ['"', "'; DROP TABLE words; --", "a%b", "a.b", "*", "hello OR cafe", "cafe 寿司", "w:", "model", "[a-z]"],
}


async def test_words_in_any_script_are_found_and_a_query_is_only_text(start_server, each_store):
    server = await start_server(api_key=["ann=a", "bob=b"], **each_store)
    ann, bob = (Sessions(server.url, token=token) for token in "ab")
    for name, texts in CHATS.items():
        messages = [{"role": "user", "content": text} for text in texts]
        await (await Wire.open(server, name, token="a")).turn(messages=messages, reply=False)
    for expected, queries in QUERIES.items():
        for query in queries:
            assert [each["id"] for each in (await ann.list(q=query))["sessions"]] == [expected] * bool(expected), query
    assert (await bob.list(q="hello"))["sessions"] == [] and len((await ann.list(q=" "))["sessions"]) == len(CHATS)

    (hit,) = (await ann.list(q="NEEDLE"))["sessions"]
    assert hit["message"] == (await ann.get("long"))["messages"][1]["id"]
    assert (
        hit["snippet"].startswith("…") and "filler the needle is here" in hit["snippet"] and len(hit["snippet"]) < 170
    )
    await ann.rename("cjk", "Lunch in Tōkyō")
    assert [(each["snippet"], "message" in each) for each in (await ann.list(q="tokyo"))["sessions"]] == [
        ("Lunch in Tōkyō", False)
    ]
    with pytest.raises(ChatError, match="at most 256"):
        await ann.list(q="x" * 300)


async def test_a_reply_is_found_once_it_has_ended_and_not_once_it_is_deleted(server):
    sessions = Sessions(server.url)
    reply = await (await Wire.open(server)).turn("go on", max_tokens=40)
    word = max(reply["content"].split(), key=len)
    assert (await sessions.list(q=word))["sessions"][0]["message"] == reply["id"]
    await sessions.delete("s")
    assert (await sessions.list(q=word))["sessions"] == []


async def test_pages_have_every_match_once_even_among_equal_times(server):
    appends = []
    for number in range(1300):
        message = {"id": "m", "content": "match" if number % 100 in (0, 99) else "other"}
        key, meta = SessionKey("default", f"{'aZ_-'[number % 4]}{number}"), Meta("", 1, 1.1 + number // 700)
        appends.append(Append(key, "w", 0, [Event(1, "w", {})], claim=True, meta=meta, messages=[message]))
    await server.backend.services.store.append(appends)
    matching = [(each.meta.updated, each.key.id) for each in appends if each.messages[0]["content"] == "match"]
    found, page = [], {"next": ""}
    while page["next"] is not None:
        page = await Sessions(server.url).list(q="match", limit=4, after=page["next"])
        found += [each["id"] for each in page["sessions"]]
    assert found == [name for _, name in sorted(matching, reverse=True)]


async def test_a_scan_agrees_with_a_plain_search_of_every_message(start_server, each_store):
    """Messages arrive in several appends."""
    store, rng, texts = (await start_server(**each_store)).backend.services.store, random.Random(0), {}

    def word():
        return "".join(rng.choices("abcdefgh12寿司", k=rng.randint(1, 7)))

    for number in range(40):
        key = SessionKey("default", f"s{number}")
        texts[key.id] = [" ".join(word() for _ in range(rng.choice([0, 1, 20, 200, 6000]))) for _ in range(3)]
        for seq, text in enumerate(texts[key.id]):
            events, messages = [Event(seq + 1, "w", {})], [{"id": f"m{seq}", "content": text}]
            await store.append([Append(key, "w", seq, events, claim=True, meta=Meta("", 1, number), messages=messages)])
    for _ in range(150):
        known = rng.choice(rng.choice(list(texts.values()))).split() or [word()]
        words = [
            rng.choice([word(), rng.choice(known), rng.choice(known)[1:] or "a"]) for _ in range(rng.randint(1, 2))
        ]
        expected = {name for name, own in texts.items() if all(each in " ".join(own) for each in words)}
        found, before = set(), None
        while scanned := await store.scan("default", before, words):
            for each in scanned:
                if await best_message(store, SessionKey("default", each.id), words, each.matches):
                    found.add(each.id)
            before = scanned[-1].updated, scanned[-1].id
        assert found == expected, words
