"""Which of a page's text the extension gives the model, and how it tells it of a change."""

import re

import pytest
from playwright.async_api import expect

from tests.support.extension import only_session, open_panel, text_read
from tests.support.layouts import BLOG_COMMENT, FURNITURE, LAYOUTS, REPLIES, prose, replies
from tests.support.servers import until

SHOP = f"""<title>Shop</title><h1>Pump</h1>{prose(2)}<dl><dt>Price<dd id=price>$49</dl>
<p id=offer>Delivery is free.</p><p>Made in Leeds.</p><div id=more></div>"""


def has_in_order(text, parts):
    return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


def beside_question(server):
    """What the newest prompt has between the last answer and the question."""
    return server.runner.prompts[-1].rpartition("<|im_start|>user")[0].rpartition("<|im_start|>assistant")[2]


async def test_each_layout_is_read_with_its_replies_and_the_rest_is_shown_as_left_out(extension, start_server, site):
    server = await start_server(context=8192)
    panel = await open_panel(extension, server, site)
    tab = extension.tab(site.url)
    wrong = {}
    for number, (name, layout) in enumerate(LAYOUTS.items()):
        site.put(f"{number}.html", layout.html)
        await tab.goto(f"{site.url}{number}.html")
        await panel.button("Read the new page").click()
        await expect(panel.button("Read the new page")).to_be_hidden()
        await expect(panel.box).to_be_focused()
        await panel.turn("say hi")
        prompt, unwanted = server.runner.prompts[-1].partition("follows.")[2], (*FURNITURE, *layout.left_out)
        left_out = "".join(await panel.page.locator(".left-out p").all_text_contents())
        if not has_in_order(prompt, layout.read) or any(part in prompt or part not in left_out for part in unwanted):
            wrong[name] = prompt
    assert not wrong, list(wrong)


async def test_a_long_article_leaves_room_for_its_comments(extension, start_server, site):
    server = await start_server()
    foreign = f"<iframe src={site.url.replace('127.0.0.1', 'localhost')}none></iframe>"
    html = f"<aside>{prose(9, 'Aside.')}</aside><h1>Pump</h1>{prose(60)}<ol>{replies(BLOG_COMMENT)}</ol>{foreign}"
    panel = await open_panel(extension, server, site, html=html)
    await panel.turn("say hi")
    prompt = server.runner.prompts[-1]
    assert has_in_order(prompt, ("Pump", "Opening words.", ".\n\n[Some text is left out here.]", *REPLIES.values()))
    await expect(panel.page.get_by_text("Too long for this model")).to_be_visible()
    await expect(panel.page.get_by_text("Left out: a frame from another site")).to_be_visible()
    assert await text_read(panel) in prompt
    # This model has a token for each byte, so the first guess at what fits is far out.
    assert 0.55 < (await only_session(server))[-1]["usage"]["prompt_tokens"] / 4096 < 0.7

    # Text that an addition pushes past the cut has not gone from the page.
    await extension.tab(site.url).evaluate(
        "document.querySelector('h1').after('Update: the maker has recalled it. '.repeat(4))"
    )
    await panel.turn("say two")
    assert "recalled" in beside_question(server) and "no longer" not in beside_question(server)


@pytest.mark.parametrize("system_prompt", [None, "Fixed."])
async def test_a_change_goes_beside_the_question_and_the_cache_stays_warm(extension, start_server, site, system_prompt):
    server = await start_server(system_prompt=system_prompt)
    panel = await open_panel(extension, server, site, html=SHOP)
    tab = extension.tab(site.url)
    await panel.turn("say one")
    await tab.evaluate("price.textContent = '$35'")
    for question in ("say two", "say three", "say more"):
        await panel.turn(question)
        assert "Price\n$35" in beside_question(server) and "$49" not in beside_question(server)
    assert server.runner.prompts[-1].count("$35") == 2 and server.runner.prompts[-1].count("Opening words.") == 1
    first, *later = (each["usage"] for each in await only_session(server) if each["role"] == "assistant")
    assert all(usage["cached_tokens"] >= first["prompt_tokens"] for usage in later)
    await expect(panel.questions).to_have_text(["say one", "say two", "say three", "say more"])
    await expect(panel.page.locator(".change")).to_have_text([re.compile(r"The page has changed.*\$35", re.DOTALL)])

    await tab.evaluate("price.textContent = '$49'; offer.remove(); more.textContent = 'Only 2 are left.'")
    await extension.kill_worker()
    await panel.turn("say four")
    assert has_in_order(beside_question(server), ("no longer says:\nDelivery is free.", "now says", "$49", "Only 2"))
    await tab.evaluate("more.remove()")
    await panel.turn("say five")
    assert "no longer says:\nDelivery is free.\nOnly 2 are left." in beside_question(server)


async def test_a_rewritten_page_is_sent_anew_without_the_old_answers(extension, start_server, site):
    server = await start_server(no_read_ahead=False, context=2048)
    panel = await open_panel(extension, server, site, html=SHOP)
    await panel.turn("say one")
    await extension.tab(site.url).evaluate("document.body.textContent = 'Owls hunt at night. '.repeat(60)")
    await panel.turn("say two")
    await panel.box.fill("say three")
    await until(lambda: "say three" in server.runner.prompts[-1])
    prompt = server.runner.prompts[-1]
    assert has_in_order(prompt, ("Owls", "say two")) and "Pump" not in prompt and "say one" not in prompt
    await expect(panel.texts).to_have_text(["one", "two"])
    await expect(panel.page.get_by_text("the model reads the page anew")).to_be_visible()


async def test_a_long_chat_keeps_the_page_under_a_fixed_system_prompt(extension, start_server, site):
    server = await start_server(context=1024, system_prompt="Fixed.")
    panel = await open_panel(extension, server, site)
    for number in range(3):
        await panel.turn(f"say {number} {'and so on ' * 10}")
    assert all("They sleep on one leg." in prompt for prompt in server.runner.prompts)
    assert "say 0" in server.runner.prompts[1] and "say 0" not in server.runner.prompts[2]
    await expect(panel.page.get_by_text("the model reads the page anew")).to_be_visible()
    await expect(panel.replies).to_have_count(3)


async def test_a_form_is_read_as_it_is_filled_in_apart_from_its_secrets(extension, start_server, site):
    html = """<h1>Order</h1><p>Name<input id=who value=Old><p>Note<textarea id=note>Old</textarea>
    <p><select id=size><option>Small<option>Large</select><p><input type=checkbox id=gift>Gift<p><input type=radio>Rush
    <p><input type=password value=secret1><input autocomplete="billing cc-number" value=secret2>
    <input type=hidden value=secret3><input autocomplete=current-password value=secret4>"""
    server = await start_server()
    panel = await open_panel(extension, server, site, html=html)
    await extension.tab(site.url).evaluate(
        "who.value = 'Ann'; note.value = 'Ring twice'; size.value = 'Large'; gift.checked = true"
    )
    await panel.turn("say hi")
    prompt = server.runner.prompts[-1]
    assert has_in_order(prompt, ("Name Ann", "Note Ring twice", "Small\nLarge (selected)", "[x] Gift", "[ ] Rush"))
    assert "secret" not in prompt and "Old" not in prompt

    # A field beside an article is not taken for one of the site's controls.
    body = f"<article><h1>Pump</h1>{prose(2)}</article><label>Quantity<input value=3></label>"
    await extension.tab(site.url).evaluate("html => document.body.innerHTML = html", body)
    await panel.turn("say two")
    assert "Quantity 3" in server.runner.prompts[-1]
