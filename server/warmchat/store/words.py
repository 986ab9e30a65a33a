"""What a search looks through: each message's distinct words, folded so that case and accents do not count.

A query's words are looked for as substrings, which needs no knowledge of where a script's words end.
"""

import re
import unicodedata

from warmchat.protocol.messages import Message, is_running, text_of

SEARCHED_CHARACTERS = 256 << 10  # of one message
# The accents of Latin, Greek and Cyrillic, and the vowel marks that Hebrew and Arabic mostly leave out.
OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u065f\u0670]")


def folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare).replace("\u2019", "'")


def words_in(text: str) -> list[str]:
    return list(dict.fromkeys(folded(text).split()))


def searched_text(message: Message) -> str:
    return (
        ""
        if is_running(message) or "content" not in message or "hidden" in message
        else text_of(message)[:SEARCHED_CHARACTERS]
    )


def words_of(message: Message) -> str:
    return " ".join(words_in(searched_text(message)))
