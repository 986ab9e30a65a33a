"""What the chat page shows of a reply is what the model wrote."""

import random
import re
from collections import Counter

from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.shown import shown

# What a reader can get from a reply: a formula as its TeX, a list's markers, and a link's address.
READABLE = """all => all.map(function read(node) {
    if (node.nodeType === Node.TEXT_NODE) return node.data;
    if (node.matches(".katex")) return node.querySelector("annotation").textContent;
    const bullet = getComputedStyle(node).listStyleType.replace("\\u2013", "-").match(/^"(.)/)?.[1] ?? "";
    const marker = node.matches("li") ? node.getAttribute("value") ?? bullet : "";
    return marker + [...node.childNodes].map(read).join("") + (node.matches("a") ? node.title : "");
})"""
PLAIN = [
    "3**2 + 4**2 = 25",
    "2*3*4",
    "__init__",
    r"C:\Users\me\_temp\*.txt",
    "(a+b)*(c+d)*e",
    "x**(1/2) + y**(1/2)",
    "f(*args, **kwargs)",
    "count(*), sum(*)",
    "src/*.py and lib/*.js",
    "src/**/x/**/y",
    "3 *4* 5",
    "int *p = a*b;",
    "snake_case_name",
    r"\d+\.\d+",
    "handlers[name]()",
    "&amp; &#65;",
    "P(A|B)",
    "from $5 to $10, or $5-$10",
    "5$ or 6$",
    "$HOME/$USER",
    "https://a.invalid/x%20y",
]
FORMULAS = ["$x^2$", "$ a = b $", "$$a*b*c$$", r"\(a_1 + b_1\)", r"\[\vec{v} = \left(\frac{a}{b}\right)\]", "$50% + 3$"]


def random_line(rng):
    """Markdown, and what must be shown of it."""
    source, kept = [], []
    for _ in range(rng.randint(1, 4)):
        kind = rng.choice(["plain", "plain", "word", "formula", "code"])
        if kind == "word":
            mark, text = rng.choice(["", "*", "**", "_", "~~"]), rng.choice(["bold", "two words", "日本語"])
        elif kind == "formula":
            mark, text = "$", rng.choice(["x^2 - 1", "a*b*c", "|x| + y_1"])
        else:
            mark, text = "`" * (kind == "code"), rng.choice([*PLAIN, "a || b"])
        source.append(mark + text + mark)
        kept.append(text)
    return " then ".join(source), " then ".join(kept)


def random_block(rng):
    (one, kept_one), (two, kept_two) = random_line(rng), random_line(rng)
    return rng.choice(
        [
            (f"{one}\n{two}", f"{kept_one} {kept_two}"),
            (f"## {one}", kept_one),
            (f"> {one}", kept_one),
            (f"- {one}\n+ {two}", f"- {kept_one} + {kept_two}"),
            (f"3. {one}\n7. {two}", f"3 {kept_one} 7 {kept_two}"),
            (f"{one}\n=\n{two}", f"{kept_one} = {kept_two}"),
            (f"$$\n{one.replace('$', '')}\n=\n- 1\n+ 2\n$$", f"{kept_one} = - 1 + 2"),
            (f"| a | b |\n|-|-|\n| {one} | {two} | extra |", f"a b {kept_one} {kept_two} extra"),
            (f"```py title=a1\n{one}\n```", f"py title=a1 {kept_one}"),
            ("[1]: https://example.invalid/2",) * 2,
        ]
    )


def is_subsequence(wanted, text):
    rest = iter(text)
    return all(character in rest for character in wanted)


async def test_no_letter_digit_or_operator_is_dropped(context, start_server):
    rng = random.Random(0)
    cases = [list(zip(*(random_block(rng) for _ in range(3)), strict=True)) for _ in range(200)]
    screen = await shown(context, await start_server(), ["\n\n".join(blocks) for blocks, _ in cases])
    await expect(screen.page.locator(".katex").first).to_be_attached()
    for (blocks, kept), text in zip(cases, await screen.texts.evaluate_all(READABLE), strict=True):
        assert is_subsequence(re.findall(r"[^\W_]|[-+*/=^%]", "".join(kept)), text), (blocks, text)


async def test_no_letter_or_digit_is_dropped_from_any_jumble_of_markup(context, start_server):
    rng = random.Random(0)
    pieces = [
        *"abc123*_`$|\\[]()#>+-=~!&;:%^/ ",
        "\n",
        "\n",
        "\n\n",
        "$$",
        "```",
        "1. ",
        "\n|-|-|\n",
        "\n-|-\n",
        "    ",
    ]
    replies = ["x" + "".join(rng.choices(pieces, k=60)) for _ in range(600)]
    screen = await shown(context, await start_server(), replies)
    await expect(screen.page.locator(".katex").first).to_be_attached()
    for reply, text in zip(replies, await screen.texts.evaluate_all(READABLE), strict=True):
        assert not Counter(re.findall(r"[^\W_]|[+=/^%]", reply)) - Counter(text), (reply, text)


async def test_arithmetic_paths_and_prices_stay_as_written_and_need_no_maths_code(context, start_server):
    requests = []
    context.on("request", lambda request: requests.append(request.url))
    screen = await shown(context, await start_server(), [*PLAIN, "* * * * *", r"It costs \$5."])
    await expect(screen.texts).to_have_text([*PLAIN, "* * * * *", "It costs $5."])
    assert len([url for url in requests if re.search(r"\.(js|css|woff2)$", url)]) == 2


async def test_emphasis_tables_and_citations_still_work(context, start_server):
    prose = "A **bold**, *slanted* and ***both*** word, (**5**), **S**mart, 这是**粗体**字, **2*3*4** and _this_."
    table = "| Code | Says |\n|-|-|\n| `a || b` | or |\n| P(A|B) | given |\n| $|x|$ | size |"
    cited = "See [1].\n\n[1]: https://a.invalid\n[2]: https://b.invalid"
    screen = await shown(context, await start_server(), [prose, table, cited])
    await expect(screen.texts.locator("strong")).to_have_text(["bold", "both", "5", "S", "粗体", "2*3*4"])
    await expect(screen.texts.locator("em")).to_have_text(["slanted", "both", "this"])
    await expect(screen.texts.get_by_role("cell")).to_contain_text(["a || b", "or", "P(A|B)", "given", "x", "size"])
    await expect(screen.texts.last.locator("p")).to_have_text(["See 1.", "[2]: https://b.invalid"])


async def test_formulas_are_typeset_as_they_stream_and_the_source_is_a_click_away(context, start_server):
    screen = await Screen.open(context, await start_server(delay=0.002))
    blocks = ["$$\nx\n=\n- 1\n+ 2\n$$", "1. So: \\[\n   a\n   - b\n   \\]", r"$\nosuchcommand$ costs $5"]
    reply = "\n\n".join([*FORMULAS, *blocks])
    await screen.turn(f"say {reply}")
    await expect(screen.texts.locator(".katex")).to_have_count(len(FORMULAS) + 2)
    await expect(screen.texts.locator(".katex-display")).to_have_count(4)
    await expect(screen.texts.locator(".katex-html").nth(5)).to_have_text("50%+3")
    await expect(screen.texts.locator("h1, ul")).to_have_count(0)
    await expect(screen.texts).to_contain_text(blocks[-1])
    fonts = "document.fonts.load('1em KaTeX_Main').then(found => found.length)"
    assert await screen.page.evaluate(fonts)
    await screen.button("Show source").click()
    assert await screen.replies.locator("pre").text_content() == reply
