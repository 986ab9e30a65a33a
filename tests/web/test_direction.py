"""Each block of text runs in the direction of its own language."""

from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.shown import shown
from tests.support.wire import Wire

ENGLISH, ARABIC, HEBREW = "Good morning!", "صباح الخير!", "בוקר טוב!"
# For each line that ends in "!", the side of the line's first letter on which the "!" is drawn.
DIRECTIONS = r"""root => {
    const found = [];
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        const left = (index) => {
            const range = new Range();
            range.setStart(walker.currentNode, index);
            range.setEnd(walker.currentNode, index + 1);
            return range.getBoundingClientRect().left;
        };
        for (const { 0: line, index } of walker.currentNode.data.matchAll(/\p{L}.*!/gu))
            found.push(left(index + line.length - 1) < left(index) ? "rtl" : "ltr");
    }
    return found;
}"""


async def test_each_block_of_a_reply_has_its_own_direction(context, start_server):
    shapes = ["{}\n\n{}", "{}\n{}", "# {}\n## {}", "- {}\n- {}", "1. {}\n   - {}", "> {}\n\n> {}", "| {} | {} |\n|-|-|"]
    replies = [shape.format(*pair) for shape in shapes for pair in [(ENGLISH, ARABIC), (HEBREW, ENGLISH)]]
    screen = await shown(context, await start_server(), replies)
    found = [await text.evaluate(DIRECTIONS) for text in await screen.texts.all()]
    assert found == [["ltr", "rtl"], ["rtl", "ltr"]] * len(shapes)


async def test_a_block_goes_by_its_prose_and_not_by_its_first_letter(context, start_server):
    replies = [
        "Python لغة برمجة سهلة",
        "`pip install a b` ثم",
        "مرحبا means hello in Arabic",
        "استخدم Visual Studio Code",
        "The Arabic translation is: الشاي هو مشروب شائع يتمتع به بسبب طعمه",
        "**Amazon Web Services**: منصة سحابية واسعة الانتشار في العالم",
    ]
    screen = await shown(context, await start_server(), replies)
    found = await screen.texts.locator("p").evaluate_all("all => all.map(each => getComputedStyle(each).direction)")
    assert found == ["rtl", "rtl", "ltr", "rtl", "ltr", "rtl"]


async def test_markers_bars_and_columns_start_on_the_right_and_code_on_the_left(context, start_server):
    blocks = [
        ENGLISH,
        f"- {ARABIC} `--all`\n- 12",
        f"> {ARABIC}",
        f"| {ARABIC} | {HEBREW} |\n|-|-|\n| a | b |",
        f"```\n{ARABIC}\n```",
    ]
    text = (await shown(context, await start_server(), ["\n\n".join(blocks)])).texts
    for item in await text.locator("li").all():
        await expect(item).to_have_css("direction", "rtl")
        await expect(item).to_have_css("margin-left", "0px")
        await expect(item).not_to_have_css("margin-right", "0px")
    await expect(text.locator("blockquote")).to_have_css("border-right-width", "3px")
    first, second = [await cell.bounding_box() for cell in await text.locator("td").all()]
    assert first["x"] > second["x"]
    await expect(text.locator("td").first).to_have_css("text-align", "right")
    for code in await text.locator("code").all():
        await expect(code).to_have_css("direction", "ltr")


async def test_each_line_of_a_question_of_reasoning_and_of_source_has_its_own_direction(context, start_server):
    server = await start_server()
    both = f"{ENGLISH}\n\n{ARABIC}"
    messages = [{"role": "user", "content": both}, {"role": "assistant", "content": both, "reasoning": both}]
    await (await Wire.open(server)).turn(messages=messages, reply=False)
    screen = await Screen.open(context, server)
    await screen.replies.get_by_text("Reasoning").click()
    await screen.button("Show source").click()
    for part in (screen.questions, screen.replies.locator(".reasoning p"), screen.replies.locator("pre")):
        assert await part.evaluate(DIRECTIONS) == ["ltr", "rtl"]
