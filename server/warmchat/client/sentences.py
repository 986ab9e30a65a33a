"""Finds where a sentence ends in text that is still being written.

A spoken sentence cannot be taken back, so an end is decided by the text up to the next sentence's first character, and
by nothing later. The sentences are then the same however the text arrives. Segmenters for whole documents do not have
this property: they move an earlier end when a quotation closes or a list goes on.
"""

import re

CLOSERS = "\"'\u2019\u201d\u00bb)\\]*_\u300d\u300f\u3011\uff09"  # quotes, brackets and Markdown's emphasis
SPACED_STOPS = ".!?\u2026\u061f\u06d4\u0964\u0965"  # with the ellipsis, and the stops of Arabic, Urdu and Hindi
UNSPACED_STOPS = "\u3002\uff01\uff1f\uff61"  # Chinese and Japanese
POSSIBLE_END = re.compile(
    rf"""(?: (?<![{SPACED_STOPS}]) (?P<stop>[{SPACED_STOPS}]++) [{CLOSERS}]*+ (?P<gap>\s++)
           | [{UNSPACED_STOPS}] [{UNSPACED_STOPS}{CLOSERS}]*+ \s*+
           | (?<=\S) [^\S\n]*+ \n \s*+
         ) (?=(?P<next>\S))""",
    re.VERBOSE,
)

# Each of these is matched at the end of the text before a full stop.
LIST_NUMBER = r"^[\s#*>_-]*+(?:\d+(?:\.\d+)*|[a-z]|[IVX]+)"
TITLE = r"\b(?:Mr|Mrs|Ms|Mx|Dr|Prof|Rev|Hon|Gen|Col|Capt|Lt|Sgt|Sen|Rep|Gov|St|Mt|Sr|Sra|Mme|Mlle|vs|cf|viz)"
INITIAL = r"(?<![\w'\u2019\u00b0])[A-HJ-Z]"  # "I" is more often a word
DOTTED = r"\b(?![ap]\.m\Z)(?:[A-Za-z]{1,2}\.)+[A-Za-z]"  # such as "e.g" and "U.S"; a time often ends a sentence
NEVER_ENDS = re.compile(rf"(?:{LIST_NUMBER}|{TITLE}|{INITIAL}|{DOTTED})\Z")
BEFORE_A_NUMBER = re.compile(
    r"\b(?:no|nr|fig|vol|ch|sec|art|pp?|ca|approx|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec)\Z", re.IGNORECASE
)


def _ends_sentence(text: str, end: re.Match[str]) -> bool:
    if not end["stop"] or "\n" in end["gap"]:
        return True
    if end["next"].islower():
        return False
    if end[0].rstrip() != ".":
        return True
    before = text[: end.start()]
    return not (NEVER_ENDS.search(before) or (end["next"].isdigit() and BEFORE_A_NUMBER.search(before)))


def first_sentence(text: str) -> str:
    """The first sentence or line, with the space after it. It is empty until the next one has begun."""
    return next((text[: end.end()] for end in POSSIBLE_END.finditer(text) if _ends_sentence(text, end)), "")
