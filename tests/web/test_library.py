"""The client library as its users get it: packed, installed elsewhere, and run in Node, a page and a worker."""

import asyncio
import base64
import json
import re
import shutil
import subprocess

import pytest
from PIL import Image
from playwright.async_api import expect

from tests.support.browser import http_address, launch_options
from tests.support.extension import Extension
from tests.support.node import node
from tests.support.parrot import Parrot
from tests.support.proxy import Proxy
from tests.support.servers import PATIENCE, REPOSITORY, scrape, until
from tests.support.wire import Wire
from warmchat.bundled import EXTENSION, EXTENSION_ORIGIN
from warmchat.client import soft_table

WEB = REPOSITORY / "web"
GUIDE = (REPOSITORY / "docs" / "javascript.md").read_text()
EXAMPLES = re.findall(r"```js\n(.*?)```", GUIDE, re.DOTALL)
STORY = "Once there was a flamingo. It stood on one leg. Then it stood on the other. The end."
LONG = " ".join(f"wörd{number}🦩" for number in range(40))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    launch_options()
    folder = tmp_path_factory.mktemp("project")
    (folder / "package.json").write_text('{"type": "module"}')
    pack = ["npm", "pack", "--ignore-scripts", "--workspace", "client", "--pack-destination", folder]
    subprocess.run(pack, cwd=WEB, check=True)
    subprocess.run(["npm", "install", "--prefer-offline", *folder.glob("*.tgz")], cwd=folder, check=True)
    return folder


@pytest.fixture
def run(context, project):
    """Runs a function's body in a page of the server's origin, with the library as `lib` and the address as `url`."""

    async def run(server, body, **given):
        page = await context.new_page()
        files = project / "node_modules" / "warmchat-client" / "dist"
        await page.route("**/lib/*", lambda route: route.fulfill(path=files / route.request.url.rpartition("/")[2]))
        await page.goto(f"{http_address(server)}/health")
        source = f"async ({{url, ...given}}) => {{ const lib = await import('/lib/index.js'); {body} }}"
        return await asyncio.wait_for(page.evaluate(source, {"url": server.url, **given}), PATIENCE)

    return run


class Storyteller(Parrot):
    def reply_to(self, request):
        return STORY if request == "Tell a story." else super().reply_to(request)


async def test_the_guides_first_examples_run_in_node(project, start_server):
    server = await start_server(Storyteller())
    pieces, spoken = [await node(project, code.replace("ws://127.0.0.1:8000", server.url)) for code in EXAMPLES[:2]]
    assert "completion_tokens: 50" in pieces
    assert spoken.splitlines() == ["Once there was a flamingo. ", "It stood on one leg. "]
    assert (await server.stored("voice")).messages[-1]["content"] == spoken.replace("\n", "")


async def test_the_guides_worker_answers_every_question_once(project, chromium, start_server, tmp_path):
    server = await start_server(delay=0.002)
    folder = shutil.copytree(
        project / "node_modules" / "warmchat-client" / "dist", tmp_path / "unpacked" / "lib"
    ).parent
    (folder / "page.html").write_text("<body>")
    ours = json.loads((EXTENSION / "manifest.json").read_text())
    kept = ("manifest_version", "name", "version", "key", "background")
    (folder / "manifest.json").write_text(
        json.dumps({"permissions": ["storage"]} | {name: ours[name] for name in kept})
    )
    async with Proxy(server.port) as proxy:
        proxy.is_refusing = True
        worker = EXAMPLES[2].replace("ws://127.0.0.1:8000", proxy.url).replace("warmchat-client", "./lib/index.js")
        (folder / "worker.js").write_text(worker)
        extension = Extension(chromium, folder, tmp_path / "profile")
        try:
            await extension.attach()
            await extension.target("service_worker", EXTENSION_ORIGIN)
            page = extension.context.pages[0]
            await page.goto(f"{EXTENSION_ORIGIN}/page.html")
            await page.evaluate(
                """() => {
                    const line = ({answer, error}) =>
                        Object.assign(document.createElement("p"), {textContent: error ?? answer});
                    chrome.storage.onChanged.addListener(({exchanges}) =>
                        exchanges && document.body.replaceChildren(...exchanges.newValue.map(line)));
                    setInterval(() => chrome.runtime.sendMessage("").catch(() => {}), 100);
                }"""
            )
            answers = page.locator("p")

            async def ask(question):
                # Chrome refuses a message until the worker has added its listener.
                send = "text => chrome.runtime.sendMessage(text).then(() => true, () => false)"
                while not await page.evaluate(send, question):
                    await asyncio.sleep(0.02)

            # Two questions wait for a server that is not there yet.
            server.runner.pause_at = 100
            await ask(f"say {LONG}")
            await ask("say two")
            await expect(answers).to_have_count(2)
            await until(lambda: proxy.refused)
            proxy.is_refusing = False
            for word, following in (("wörd2", 300), ("wörd15", None)):
                await expect(answers.first).to_contain_text(word)
                await extension.kill_worker()
                server.runner.pause_at = following
            await expect(answers).to_have_text([LONG, "two"])

            # Another client's reply makes the session busy.
            (session,) = [each["id"] for each in (await server.http.get("/v1/sessions")).json()["sessions"]]
            other = await Wire.open(server, session)
            server.runner.pause_at = 2
            await other.send("send", turn="other", content="say other", interrupt=True)
            await until(lambda: server.runner.paused)
            await ask("say three")
            while not (await scrape(server)).get("errors_total socket busy"):
                await asyncio.sleep(0.02)
            server.runner.pause_at = None
            await expect(answers).to_have_text([LONG, "two", "three"])
            assert "say other" in server.runner.prompts[-1] and len(server.runner.prompts) == 4
        finally:
            server.runner.pause_at = None
            extension.close()


@pytest.mark.parametrize("binary", [False, True])
async def test_no_chunk_is_repeated_or_lost_when_sockets_drop(project, start_server, binary):
    server = await start_server(delay=0.003)
    async with Proxy(server.port) as proxy:
        reading = asyncio.create_task(
            node(
                project,
                f"""import {{connect}} from "warmchat-client"; import {{msgpack}} from "warmchat-client/msgpack";
                const chat = await connect("{proxy.url}", {{codec: {"msgpack" if binary else "undefined"}}});
                for await (const text of await chat.send("say {LONG}")) process.stdout.write(text);
                chat.close();""",
            )
        )
        await until(lambda: server.runner.prompts)
        while not reading.done():
            proxy.cut()
            await asyncio.sleep(0.15)
        assert await reading == LONG and proxy.connections > 3


async def test_a_send_whose_answer_was_lost_is_resent_and_runs_once(run, context, start_server):
    server = await start_server()
    async with Proxy(server.port) as proxy:
        await context.expose_function("deafen", lambda: setattr(proxy, "deaf", True))
        script = """const chat = await lib.connect(url);
            await deafen();
            return (await (await chat.send("say once")).result()).content;"""
        running = asyncio.create_task(run(proxy, script))
        await until(lambda: server.runner.prompts)
        proxy.cut()
        assert await running == "once" and len(server.runner.prompts) == 1


async def test_words_are_whole_however_the_text_arrives(run, start_server):
    script = """const reply = await (await lib.connect(url)).send(given.text), words = [];
        for await (const word of reply.words()) words.push(word);
        return words;"""
    words = await run(await start_server(delay=0.01), script, text="say One  two,\nthr🦩ee 日本。ok ")
    assert words == ["One", "  two,", "\nthr🦩ee", " 日", "本", "。", "ok", " "]


async def test_a_saved_cursor_goes_on_from_the_first_unread_word(run, start_server):
    script = """let saved; const storage = {load: () => saved, save: (cursor) => { saved = cursor; }}, read = [];
        const first = await lib.connect(url, {storage});
        for await (const word of (await first.send("say a b c d")).words()) {
            if (word === " c") break;
            read.push(word);
        }
        first.close();
        for await (const text of (await lib.connect(url, {storage})).restored[0]) read.push(text);
        const left = (await lib.connect(url, {storage})).restored.length;
        saved = saved.replace('"version":1', '"version":2');
        return [read.join(""), left, await lib.connect(url, {storage}).catch(error => error.message)];"""
    assert await run(await start_server(), script) == ["a b c d", 0, "storage: the cursor was saved by a newer client"]


async def test_a_turns_key_can_be_retried_after_an_abort_but_not_reused(run, start_server):
    script = """const chat = await lib.connect(url), stop = new AbortController(), same = {turn: "t", parent: "root"};
        const withdrawn = chat.send("say once", {...same, signal: stop.signal}).catch(error => error.name);
        stop.abort();
        const outcomes = [await withdrawn], reply = await chat.send("say once", same);
        outcomes.push(await chat.send("say other", same).catch(error => error.field));
        return [...outcomes, (await reply.result()).content];"""
    assert await run(await start_server(delay=0.01), script) == ["AbortError", "turn", "once"]


async def test_errors_name_their_cause_and_leave_the_chat_usable(run, start_server):
    server = await start_server(api_key=["ann=key"], max_frame="4KB")
    script = """const why = (promise) =>
            promise.then(() => "fine", error => [error.code, error.field ?? error.closeCode ?? null]);
        const tokens = ["stale", "key"];
        const chat = await lib.connect(url, {token: () => tokens.shift(), session: "s"});
        const sessions = new lib.Sessions(url, {token: "key"});
        const outcomes = [
            await why(lib.connect(url)),
            await why(lib.connect(url, {session: "a/b"})),
            await why(chat.send("x", {options: {top_p: 2}})),
            await why(chat.send("x", {options: {temperature: NaN}})),
            await why(chat.send("x".repeat(5000))),
            await why(chat.send("x", {signal: AbortSignal.abort()})),
            await why(sessions.get("s")),
        ];
        const reply = await chat.send("babble");
        await sessions.delete("s");
        return [...outcomes, await why(reply.result())];"""
    assert await run(server, script) == [
        ["closed", 4401],
        ["invalid", "session"],
        ["invalid", "options.top_p"],
        ["invalid", None],
        ["invalid", None],
        [20, None],  # DOMException.ABORT_ERR
        ["not_found", None],
        ["closed", 4404],
    ]


async def test_reasoning_scores_logits_tools_and_images_reach_the_app(project, start_server):
    parrot = Parrot()
    parrot.takes_images = True
    server = await start_server(parrot)
    Image.new("RGB", (8, 8), "red").save(project / "red.png")
    script = """import assert from "node:assert/strict"; import {readFileSync} from "node:fs";
        import {connect, imagePart, imagesOf, toolResult} from "warmchat-client";
        import {msgpack} from "warmchat-client/msgpack";
        for (const codec of [undefined, msgpack]) {
            let saved; const storage = {load: () => saved, save: (cursor) => { saved = cursor; }};
            const first = await connect(url, {codec, storage}), rows = [], read = {reasoning: "", text: ""};
            await assert.rejects(first.send("hi", {options: {logits: true}}), {field: "options.logits"});
            const options = {logits: true, logprobs: 0, tools: [{function: {name: "f"}}]};
            const said = 'say <think>hmm</think>So<tool_call>{"name": "f", "arguments": {}}</tool_call>';
            const reply = await first.send(said, {options, onLogits: (row) => rows.push(row)});
            for await (const {kind, text} of reply.withReasoning()) {
                if (kind === "text") break;
                read[kind] += text;
            }
            const cursor = saved;
            await reply.result();
            first.close();
            assert.ok(rows.length > 0 && rows.length === reply.tokens.length && !reply.missedScores);
            for (const [index, {id, values}] of rows.entries()) {
                const logprob = values[id] - Math.log(values.reduce((sum, value) => sum + Math.exp(value), 0));
                assert.ok(values instanceof Float32Array && Math.abs(logprob - reply.tokens[index].logprob) < 1e-4);
            }

            saved = cursor;
            const chat = await connect(url, {codec, storage}), [restored] = chat.restored;
            for await (const {kind, text} of restored.withReasoning()) read[kind] += text;
            assert.deepEqual([read, restored.missedScores], [{reasoning: "hmm", text: "So"}, true]);

            const result = toolResult(restored.toolCalls[0], {sum: 42});
            const {tool_call_id, content} = await (await chat.send([result], {reply: false})).result();
            assert.deepEqual([tool_call_id, content], [reply.toolCalls[0].id, '{"sum":42}']);

            const file = readFileSync("red.png");
            const parts = [await imagePart(file), await imagePart(new Blob([file]))];
            const shown = await (await chat.send(parts, {reply: false})).result();
            assert.deepEqual(imagesOf(shown), Array(2).fill(`data:image/png;base64,${file.toString("base64")}`));
            chat.close();
        }"""
    await node(project, f'const url = "{server.url}"; {script}')


async def test_a_prompt_is_scored_without_a_reply(project, start_server):
    server = await start_server()
    script = """import {connect} from "warmchat-client";
        const chat = await connect(url);
        const reply = await chat.send("score me", {reply: false, options: {prompt_logprobs: 0}});
        await reply.result();
        console.log(reply.missedScores, reply.promptTokens.map(({text}) => text).join(""));
        chat.close();"""
    printed = await node(project, f'const url = "{server.url}"; {script}')
    assert printed.startswith("false <|im_start|>") and "score me" in printed


async def test_a_calls_pieces_are_read_once_across_a_saved_cursor(project, start_server):
    server = await start_server(delay=0.005)
    script = """import assert from "node:assert/strict"; import {connect} from "warmchat-client";
        let saved; const storage = {load: () => saved, save: (cursor) => { saved = cursor; }}, read = [];
        const first = await connect(url, {storage}), text = `{"text": "${"word ".repeat(20)}"}`;
        const said = `say <tool_call>{"name": "f", "arguments": ${text}}</tool_call>`;
        const reply = await first.send(said, {options: {tools: [{function: {name: "f"}}]}});
        for await (const piece of reply.callPieces()) {
            if (read.length === 2) break;
            read.push(piece);
        }
        first.close();
        const chat = await connect(url, {storage}), [restored] = chat.restored;
        for await (const piece of restored.callPieces()) read.push(piece);
        assert.equal(read.map((piece) => piece.arguments).join(""), text);
        assert.deepEqual(restored.partialCalls, [{id: restored.toolCalls[0].id, name: "f", arguments: text}]);
        chat.close();"""
    await node(project, f'const url = "{server.url}"; {script}')


async def test_the_guides_page_needs_only_the_server(context, start_server, site):
    (html,) = re.findall(r"```html\n(.*?)```", GUIDE, re.DOTALL)
    server = await start_server(allow_origin=[site.url.rstrip("/")])
    site.put("index.html", html.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"))
    page = await context.new_page()
    await page.goto(site.url)
    await page.get_by_role("textbox").fill("say Hello 🦩")
    await page.keyboard.press("Enter")
    await expect(page.locator("output")).to_have_text("Hello 🦩")


async def test_models_are_listed_loaded_and_held(run, start_flock):
    script = """const chat = await lib.connect(`${url}/v1`);
        const failure = await chat.load("birds/broken").catch(error => error.code);
        await chat.load("birds/b");
        const loaded = chat.models.filter(({loaded}) => loaded).map(({name}) => name);
        await (await chat.send("who", {options: {model: "birds/b"}})).result();
        const edited = await (await chat.edit(chat.history()[0].id, "say again")).result();
        return [failure, loaded, chat.modelPatterns, edited.model, chat.modelAt(), chat.modelAt("root")];"""
    expected = ["model_unavailable", ["birds/a", "birds/b"], ["birds/*"], "birds/b", "birds/b", "birds/a"]
    assert await run(await start_flock(), script) == expected


async def test_a_soft_table_is_encoded_as_in_python(run, start_server):
    rows = [[0.5, -1, 3.25], [1e-3, 0, 7]]
    table = await run(await start_server(), "return lib.softTable(given.rows);", rows=rows)
    assert table | {"data": base64.b64decode(table["data"])} == soft_table(rows)


async def test_history_is_searched_forked_annotated_and_erased(run, start_server):
    script = """const chat = await lib.connect(url, {session: "s"}), sessions = new lib.Sessions(url);
        const reply = await (await chat.send("say secret")).result();
        await sessions.setMetadata("s", {ticket: 7});
        const {metadata} = await sessions.updateMessage("s", reply.id, {metadata: {rating: 5}});
        const fork = await sessions.fork("s", {id: "copy", at: reply.parent});
        const again = await sessions.fork("s", {id: "copy"}).catch(error => error.code);
        for (const id of [reply.id, reply.parent]) await sessions.erase("s", id);
        const found = await sessions.list({q: "SECRET"});
        return [metadata, fork.metadata, again, found.sessions.map(({id, snippet}) => [id, snippet])];"""
    assert await run(await start_server(), script) == [{"rating": 5}, {"ticket": 7}, "exists", [["copy", "say secret"]]]
