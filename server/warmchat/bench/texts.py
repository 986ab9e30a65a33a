"""Prompts for the benchmark. Each is new, so that no cache has seen it, and the same for every server in a round."""

import json
import random
import re
from pathlib import Path

PEOPLE = ["The baker", "A young engineer", "The old captain", "Our neighbour", "The teacher", "A tired doctor"]
ACTIONS = ["repaired", "painted", "carried", "counted", "described", "borrowed", "measured", "photographed"]
THINGS = ["the wooden boat", "a box of letters", "the garden wall", "three small clocks", "the broken radio"]
PLACES = ["near the river", "behind the station", "in the market", "on the north hill", "under the bridge"]
TIMES = ["before sunrise", "after the storm", "on Monday", "during the festival", "late that winter"]
# A request that keeps a model writing until the token limit.
ASK = "Write a very long story about this, in at least ten paragraphs."
OPEN_QUESTIONS = (
    "Explain why the sky is blue to a ten-year-old.",
    "Plan a three-day walking trip in the mountains.",
    "What should I think about before adopting a dog?",
    "Write a letter that thanks a neighbour for watering my plants.",
    "Compare renting a flat with buying one.",
    "How does a hash table work, and when is it slow?",
)
DRAFTS = [
    (
        "Correct the spelling in this text, and give me the whole text again.",
        "Our team meets every Tuesday to reveiw the orders that came in over the weekend. Last month we noticed that "
        "deliveries to the northern villages were often late, because the bridge was closed for repairs and the "
        "drivers had to take a longer road. We decided to load those vans the evening before, and leave at six. "
        "Since then only two parcels have been delayed, and several costumers have written to thank us. Next we will "
        "look at the packing room, where the shelves are too high and the lables are hard to read.",
    ),
    (
        "Rewrite this code with the variable total renamed to amount. Give only the code.",
        "def invoice(items, tax_rate, discount=0):\n    total = 0\n    for item in items:\n"
        "        if item.quantity <= 0:\n            raise ValueError(f'bad quantity for {item.name}')\n"
        "        total += item.price * item.quantity\n    if discount:\n        total -= total * discount / 100\n"
        "    tax = round(total * tax_rate, 2)\n    return {'net': total, 'tax': tax, 'gross': total + tax}",
    ),
    (
        "Here is my letter. Write it out again with Friday changed to Monday.",
        "Dear Ms Okafor, thank you for showing me round the workshop last week. I was glad to see how the old looms "
        "are kept running, and I have thought a good deal about what you said of the apprentices. I could start on "
        "Friday, if that suits you, and I would bring my own tools. The early train reaches your station at half past "
        "seven, so I can be at the gate before eight. Please tell me if there are any forms that I should fill in "
        "beforehand. With best wishes, Daniel",
    ),
]
REWRITES = [f"{request}\n\n{text}" for request, text in DRAFTS]
# For a trace's prompts. They are equally long, so that they have equally many tokens even if a token is a byte.
SHORT_WORDS = re.findall(
    r"\w+",
    "act age air arm art bad bag bar bed big box boy bus buy can car cat cup cut day dog dry ear eat egg end eye far "
    "few fit fly fun gas get hat hit hot ice job key law leg low man map new oil old pay put red run sea set sit sky "
    "sun tax tea ten top war way win",
)


def passage(rng: random.Random, sentences: int) -> str:
    parts = (PEOPLE, ACTIONS, THINGS, PLACES, TIMES)
    return " ".join(" ".join(rng.choice(words) for words in parts) + "." for _ in range(sentences))


def opening(rng: random.Random, sentences: int) -> str:
    return f"{rng.randrange(10**6):06}: {passage(rng, sentences)} {ASK}"


def follow_up(rng: random.Random) -> str:
    """About 40 tokens with a chat template's own."""
    return f"{passage(rng, 1)} Now write a much longer story about that, in at least ten paragraphs."


def question(rng: random.Random) -> str:
    return f"Who {rng.choice(ACTIONS)} {rng.choice(THINGS)} {rng.choice(PLACES)}?"


def read_prompts(path: Path) -> tuple[str, ...]:
    """One on each line: plain text, or JSON with a list of `turns`, of which the first is taken."""
    lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    return tuple(str(json.loads(line)["turns"][0]) if line.startswith("{") else line for line in lines)
