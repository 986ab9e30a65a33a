"""Text on the chat page: Markdown is drawn, and nothing else becomes markup."""

from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.testclient import TestClient

from tests.support.browser import Screen, http_address
from tests.support.wire import Wire
from warmchat.api.page import page_routes

CODE = 'def greet():\n    return "<b>hi</b>"'
RICH = f"""# Title

See [the docs][ref], *this* and `that`.

3. three
4. four
   - nested

| Left | Right |
|:-|-:|
| a | 1 |

```python
{CODE}
```

[ref]: https://docs.invalid/page"""
# The markup, apart from the order of attributes, which is the order in which they were set.
TREE = """function tree(node) {
    const attributes = [...(node.attributes ?? [])].map(({ name, value }) => [name, value]).sort();
    return [node.nodeName, node.data, attributes, [...node.childNodes].map(tree)];
}"""


async def test_a_streamed_reply_is_drawn_as_it_would_be_whole(context, start_server):
    screen = await Screen.open(context, await start_server(delay=0.003))
    await screen.turn(f"say {RICH}")
    streamed = await screen.texts.evaluate(TREE)
    await screen.page.reload()
    await screen.settled()
    assert await screen.texts.evaluate(TREE) == streamed
    await expect(screen.texts.get_by_role("link")).to_have_attribute("href", "https://docs.invalid/page")
    await expect(screen.texts.locator("ol")).to_have_attribute("start", "3")
    await expect(screen.texts.get_by_role("cell", name="1")).to_have_css("text-align", "right")
    await expect(screen.texts.locator(".hljs-keyword")).to_have_text(["def", "return"])
    await screen.button("Copy code").click()
    assert await screen.page.evaluate("navigator.clipboard.readText()") == CODE
    await screen.button("Copy message").last.click()
    assert await screen.page.evaluate("navigator.clipboard.readText()") == RICH


async def test_hostile_text_stays_text_and_loads_nothing(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    bait = f"{http_address(server)}/bait"
    requests = []
    context.on("request", lambda request: requests.append(request.url))
    hostile = [
        f'<img src="{bait}" onerror="window.hit=1">',
        "<script>window.hit=1</script>",
        f"<style>@import '{bait}';</style><iframe src='{bait}'></iframe>",
        "[a](javascript:window.hit=1) [b](JaVa&#x09;Script:1) [c](data:text/html,x) [d](/v1/sessions) <vbscript:x>",
        f"![picture]({bait})",
        '```"><svg/onload=window.hit=1>\n</code><img src=x>\n```',
        "```constructor\nx\n```",
        "```html\n<script>window.hit=1</script>\n```",
    ]
    await screen.turn("say " + "\n\n".join(hostile))
    await expect(screen.texts).to_contain_text(hostile[0])
    await expect(screen.page.get_by_role("navigation")).to_contain_text("say <img src=")
    await expect(
        screen.page.locator("#app :is(script, style, iframe, [onerror], [onload]), article img")
    ).to_have_count(0)
    links = await screen.texts.locator("a").evaluate_all("all => all.map(link => [link.href, link.rel])")
    assert links and all(href.startswith(bait) and rel == "noopener noreferrer" for href, rel in links)
    assert await screen.page.evaluate("window.hit") is None
    assert not [url for url in requests if "bait" in url]


async def test_absurd_nesting_loses_no_text(context, start_server):
    server = await start_server()
    deep = ["*" * 3000 + "stars" + "*" * 3000, "- " * 60 + "list\n\nafter", "> " * 200 + "quote"]
    await (await Wire.open(server)).turn(
        messages=[{"role": "assistant", "content": text} for text in deep], reply=False
    )
    await expect((await Screen.open(context, server)).texts).to_contain_text(["stars", "after", "quote"])


async def test_the_page_has_a_strict_policy_and_needs_no_token(context, start_server):
    server = await start_server(api_key=["ann=key"])
    response = await server.http.get("/")
    policy = response.headers["content-security-policy"]
    assert response.status_code == 200 and "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy and "http" not in policy and "*" not in policy
    assert (await server.http.get("/assets/%2e%2e/%2e%2e/%2e%2e/app.py")).status_code == 404


def test_without_a_built_page_the_root_says_what_is_missing(tmp_path):
    response = TestClient(Starlette(routes=page_routes(tmp_path / "absent"))).get("/")
    assert response.status_code == 404 and "without Node" in response.text
