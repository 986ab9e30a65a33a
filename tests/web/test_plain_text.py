"""The characters of Markdown and TeX stay on the page when they are text, and act when they are markup."""

# The unusual punctuation is meant.
# ruff: noqa: RUF001

import random
import re

from playwright.async_api import expect

from tests.support.prose import random_prose
from tests.support.shown import shown, visible_texts

PRICES = ["Prices: $$ - $$$", "$$ or $$", "$-$$", "$ = 10-20, 30 $", "Price: $$\nFood: good\nPrice: $$", "$5 or R$ 25"]
CODE = [
    "mode '_r_'",
    "LIKE '_a_%'",
    "-name '*test*'",
    "/_next_/",
    "int *a, *b = (void*)c",
    r"s/\(abc\)/x/",
    r"grep '\(abc\)'",
    r"match \(\d+\) or \[.*\]",
    r"\[ERROR\] full",
    r"s/\$1/x/",
    "$a=$(pwd)",
    "vec![1]()",
    r"$5 for C:\temp\old, or $$ in ..\build\ and $$",
    r"~$data.docx is in \\host\c$\temp",
    r"$$$ in C:\Program Files\ ($$)",
]
LINE_ENDS = ["It is in C:\\temp\\\nOpen it.", "C:\\Program Files\\\nor build\\\nthen", "make \\\n  all"]
LINE_STARTS = [
    "12\n* 45",
    "  12\n* 45\n-----\n 540",
    "12\n- 45\n+ 3",
    "total = price\n  * count",
    "* * * * * backup",
    ">= 5",
    ">>> print(1)",
    "> 100 ms is slow",
    "# of items: 3",
    "~~~ Welcome ~~~\nto the show",
    "|x|\n--",
    "*",
]
OTHERS = [
    "长**2+宽**2",
    "长*宽*高",
    "好的~~谢谢~~",
    "(*^ω^*)",
    "don`t, it`s fine",
    "Ann <ann@example.com>",
    "****1234 and 5678****",
]
FORMULAS = [
    "$x$",
    "$2x + 3y$",
    "$ABC$",
    "$[0, 1)$",
    "$f'(x)$",
    "$x^*$",
    "$n!$",
    "$O(n)$",
    "$1, 2, 3$",
    "$-1$",
    "$|x|$",
    "$P(A|B)$",
    r"$\|u-v\|_2$",
    "$x_1, ... x_n$",
    "$=$",
    "**$x = 2$**",
    "($a_i$)",
    "设$x$为",
    "$x$-axis",
    r"$f:\mathbb{R} \to \mathbb{R}$",
    r"$T:\Omega\to X$",
    r"$1, ...\infty$",
    r"\( abc \)",
    r"\(n\)th",
    r"m/\(s^2\)",
    r"\( speed = distance / time \)",
    r"so \[ a = b \] holds",
    "so $$x$$ holds",
    "\n\\[ 42 \\]\n",
    "\n$$ = 5 $$\n",
    "$$\n\\begin{matrix}a & b \\\\d & 1\\end{matrix}\n$$",
]


def unspaced(text):
    return re.sub(r"\s", "", text)


async def test_text_that_looks_like_markup_is_shown_as_written(context, start_server):
    replies = [*PRICES, *CODE, *LINE_ENDS, *LINE_STARTS, *OTHERS]
    screen = await shown(context, await start_server(), replies)
    assert [text.split() for text in await screen.texts.all_inner_texts()] == [reply.split() for reply in replies]
    await expect(screen.texts.locator("li, blockquote, em, strong, s, code, .untypeset")).to_have_count(0)


async def test_prose_keeps_every_character(context, start_server):
    rng = random.Random(0)
    replies = [random_prose(rng) for _ in range(1000)]
    for reply, text in zip(replies, await visible_texts(context, await start_server(), replies), strict=True):
        assert unspaced(text) == unspaced(reply)


async def test_prose_keeps_every_finished_word_while_it_streams(context, start_server):
    """The last word may be markup so far, as `_a_` is on its way to `_a_b`."""
    rng = random.Random(1)
    prefixes = [reply[:end] for reply in (random_prose(rng) for _ in range(50)) for end in range(3, len(reply), 3)]
    for prefix, text in zip(prefixes, await visible_texts(context, await start_server(), prefixes), strict=True):
        assert unspaced(text).startswith(unspaced(re.sub(r"\S*\s*$", "", prefix))), prefix


async def test_formulas_without_commands_or_spaces_around_them_are_typeset(context, start_server):
    screen = await shown(context, await start_server(), [f"Take {formula} here." for formula in FORMULAS])
    await expect(screen.texts.locator(".katex").first).to_be_attached()
    counts = await screen.texts.evaluate_all("all => all.map(text => text.querySelectorAll('.katex').length)")
    assert [formula for formula, count in zip(FORMULAS, counts, strict=True) if count != 1] == []


async def test_emphasis_works_beside_the_punctuation_of_any_script(context, start_server):
    bold = [
        "**「注意」**です",
        "这是**“重点”**内容",
        "**注意：**请看",
        "**강조(중요)**는",
        "هذا **مهم**، و**جيد**؟",
        "यह **ठीक**।",
    ]
    bold += [
        "**注意：**Python很好",
        "用Python**「写」**",
        "***5***",
        "**1) Start**",
        "**Use `a/`**:",
        "- Price: $$\n- **Food**: good\n- Price: $$",
    ]
    slanted = ['"*Hamlet*"', "where _n_ is", "这是*斜体*字", "*Why not?*", "(*see above*)", "*a * b*", "*`code`*"]
    struck = ["was ~~$5~~ $4", "价格~~100~~80元"]
    screen = await shown(context, await start_server(), [*bold, *slanted, *struck])
    await expect(screen.texts.locator("strong")).to_have_text(
        re.findall(r"\*\*([^*]+)\*\*", "".join(bold).replace("`", ""))
    )
    await expect(screen.texts.locator("em")).to_have_text(
        ["5", "Hamlet", "n", "斜体", "Why not?", "see above", "a * b", "code"]
    )
    await expect(screen.texts.locator("s")).to_have_text(["$5", "100"])


async def test_blocks_and_hard_breaks_still_work(context, start_server):
    lists = ["Primes:\n* 2\n* 3", "Scores for 2024\n* 45\n* 50", "## 2024\n* 7", "12\n* A dozen", "1) one\n2) two"]
    quotes = ["> Be brief.", ">Be kind.", "> **Note**\n>\n> > 1. Nested"]
    others = [
        "## Press #",
        "## Closed ##",
        "Above\n\n---\n\n* * *",
        "~~~py\npass\n~~~",
        "Roses are red,\\\nviolets  \nblue",
    ]
    screen = await shown(context, await start_server(), [*lists, *quotes, *others])
    items = screen.texts.get_by_role("listitem")
    await expect(items).to_have_text(["2", "3", "45", "50", "7", "A dozen", "one", "two", "Nested"])
    await expect(items.filter(has_text="two")).to_have_css("list-style-type", '"2) "')
    await expect(screen.texts.locator("blockquote")).to_have_count(4)
    await expect(screen.texts.get_by_role("heading")).to_have_text(["2024", "Press #", "Closed"])
    await expect(screen.texts.locator("hr")).to_have_count(2)
    await expect(screen.texts.locator("pre")).to_have_text("pass")
    assert await screen.texts.last.inner_text() == "Roses are red,\nviolets\nblue"
