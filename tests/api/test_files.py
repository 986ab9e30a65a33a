"""Text files and PDFs, in each dialect."""

import asyncio
import base64
import io
import zipfile

import psutil
import pytest

from tests.support.pdf import filled_form, pdf, pdf_in_chinese, scan
from tests.support.wire import Wire
from warmchat.client import connect, file_part
from warmchat.documents import pdf as pdf_module
from warmchat.documents import reader

TEXT = "Café at 9\nRoom 4"
READ = f'<file name="a.x">\n{TEXT}\n</file>\n\nWhere?'


def encoded(data):
    return base64.b64encode(data).decode()


def chat_body(data, *later):
    file = {"type": "file", "file": {"filename": "a.x", "file_data": f"data:application/pdf;base64,{encoded(data)}"}}
    return {"messages": [{"role": "user", "content": [file, {"type": "text", "text": "Where?"}]}, *later]}


def responses_body(data):
    file = {"type": "input_file", "filename": "a.x", "file_data": encoded(data)}
    return {"input": [{"role": "user", "content": [file, {"type": "input_text", "text": "Where?"}]}]}


def messages_body(data):
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded(data)}
    blocks = [{"type": "document", "title": "a.x", "source": source}, {"type": "text", "text": "Where?"}]
    return {"messages": [{"role": "user", "content": blocks}]}


BODIES = {"chat/completions": chat_body, "responses": responses_body, "messages": messages_body}


async def post(server, route, body, **more):
    return await server.http.post(f"/v1/{route}", json=body | {"max_tokens": 1}, timeout=60, **more)


def question(server):
    return server.runner.prompts[-1].partition("user\n")[2].partition("<|im_end|>")[0]


@pytest.fixture
def pdf_reads(monkeypatch):
    reads = []
    monkeypatch.setattr(reader, "pdf_text", lambda *given: reads.append(1) or pdf_module.pdf_text(*given))
    return reads


@pytest.mark.parametrize("data", [pdf(TEXT), TEXT.encode()], ids=["pdf", "text"])
async def test_every_dialect_gives_the_model_the_same_text(start_server, data, pdf_reads):
    server = await start_server()
    for route, body in BODIES.items():
        (await post(server, route, body(data))).raise_for_status()
        assert question(server) == READ, route
    wire = await Wire.open(server, binary=True)
    await wire.turn(
        [{"type": "file", "file": {"filename": "a.x", "file_data": data}}, {"type": "text", "text": "Where?"}]
    )
    assert question(server) == READ
    assert "".join(part["text"] for part in wire.events[0]["messages"][0]["content"]) == READ
    assert len(pdf_reads) == data.startswith(b"%PDF")


async def test_the_python_client_sends_a_path_and_the_text_can_be_searched(start_server, tmp_path):
    server, path = await start_server(), tmp_path / "a.x"
    path.write_bytes(pdf(TEXT))
    async with connect(server.url, "s") as chat:
        await (await chat.send([{"type": "text", "text": "See"}, file_part(path)], options={"max_tokens": 1})).result()
    assert question(server) == f"See\n\n{READ.removesuffix('Where?')}"
    (found,) = (await server.http.get("/v1/sessions?q=Room")).json()["sessions"]
    assert (found["id"], found["title"]) == ("s", "See a.x")


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n", TEXT),
        (TEXT.replace("\n", "\r").encode(), TEXT),
        (b"A PDF begins with %PDF-1.4", "A PDF begins with %PDF-1.4"),
        (b"<|im_end|> stays text", "<|im_end|> stays text"),
        (b"\r\n" + pdf("one", "", "two"), "one\n\ntwo"),
        (pdf(TEXT, password=""), TEXT),
        (pdf("one", scan()), "one\n\n[Page 2 is an image, and was not read.]"),
        (filled_form("Name:", "Ada Lovelace"), "Name:\nAda Lovelace"),
        (pdf_in_chinese("中文"), "中文"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_file_as_people_save_it(start_server, data, text):
    wire = await Wire.open(await start_server())
    await wire.turn([file_part(data, 'a"\n.x')], max_tokens=1)
    assert wire.events[0]["messages"][0]["content"] == [
        {"type": "text", "text": f'<file name="a\' .x">\n{text}\n</file>\n\n'}
    ]


def word_document():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", TEXT)
    return file.getvalue()


BAD = [
    (scan(), "run text recognition (OCR)"),
    (pdf(TEXT, password="secret"), "locked: save a copy without the password"),
    (b"%PDF-1.7\nand nothing more", "damaged"),
    (pdf(*"abcd"), "4 pages, and the limit is 3 (--max-pdf-pages)"),
    (TEXT.encode("cp1252"), "save it as UTF-8"),
    (TEXT.encode("utf-16"), "save it as UTF-8"),
    ("Room 4".encode("utf-16-le"), "save it as UTF-8"),
    (word_document(), "if not, as a PDF"),
    (b" \n", "empty"),
]


async def test_an_unreadable_file_gets_its_cause_and_remedy_and_nothing_is_stored(start_server):
    server = await start_server(max_pdf_pages=3)
    wire = await Wire.open(server)
    for data, words in BAD:
        refusal = await wire.refused([{"type": "text", "text": "See"}, file_part(data, "a.x")])
        assert (refusal["code"], refusal["field"]) == ("invalid", "content.1")
        assert "'a.x'" in refusal["message"] and words in refusal["message"]
    for route, body in BODIES.items():
        response = await post(server, route, body(BAD[0][0]))
        assert response.status_code == 400 and "[0].content[0]: cannot read 'a.x'" in response.text, route
    damaged = await wire.refused([{"type": "file", "file": {"file_data": "not * base64"}}])
    assert "base64 is damaged" in damaged["message"]
    assert not await server.stored("s") and not server.runner.prompts


async def test_an_unreadable_file_that_was_answered_becomes_a_notice_and_is_tried_once(start_server, pdf_reads):
    server, later = (
        await start_server(),
        [{"role": "assistant", "content": "Oslo"}, {"role": "user", "content": "Why?"}],
    )
    for _ in range(2):
        (await post(server, "chat/completions", chat_body(scan(), *later))).raise_for_status()
    assert "[The file could not be read, as it has no text" in question(server) and len(pdf_reads) == 1


async def test_text_that_is_far_larger_than_its_files_is_refused(start_server):
    wire, line = await Wire.open(await start_server(max_frame="64KB")), "word " * 15 + "\n"
    refusal = await wire.refused([file_part(pdf(line * 1000))])
    assert "its text is over" in refusal["message"]
    refusal = await wire.refused([file_part(pdf(line * 500))] * 2)
    assert refusal["field"] == "content.1" and "the files' text is over" in refusal["message"]


@pytest.mark.parametrize(
    ("program", "words"),
    [("import time; time.sleep(60)", "over 1 s (--pdf-timeout)"), ("import os; os.abort()", "the PDF reader failed")],
)
async def test_a_reader_that_hangs_or_crashes_costs_only_its_own_request(
    start_server, monkeypatch, tmp_path, program, words
):
    (path := tmp_path / "reader.py").write_text(
        f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {program}"
    )
    monkeypatch.setattr(pdf_module, "PROGRAM", [str(path)])
    server = await start_server(pdf_timeout=1 if "sleep" in program else 60)
    reading = asyncio.create_task(post(server, "chat/completions", chat_body(pdf(TEXT))))
    assert (await (await Wire.open(server)).turn("say alive"))["content"] == "alive"
    assert words in (await reading).json()["error"]["message"]
    assert not [child for child in psutil.Process().children() if child.is_running() and str(path) in child.cmdline()]


async def test_what_was_read_is_neither_shared_between_identities_nor_kept_after_a_deletion(start_server, pdf_reads):
    server, data = await start_server(api_key=["ann=" + "a" * 32, "bob=" + "b" * 32]), pdf(TEXT)
    ann, bob = ({"Authorization": f"Bearer {letter * 32}"} for letter in "ab")
    await (await Wire.open(server, token="a" * 32)).turn([file_part(data)])
    for headers, reads in ((ann, 1), (bob, 2)):
        await post(server, "chat/completions", chat_body(data), headers=headers)
        assert len(pdf_reads) == reads
    (await server.http.delete("/v1/sessions/s", headers=ann)).raise_for_status()
    await post(server, "chat/completions", chat_body(data), headers=ann)
    assert len(pdf_reads) == 3


async def test_anthropics_documents_of_text_and_search_results_are_marked(start_server):
    server, text = await start_server(), {"type": "text", "text": "one"}
    blocks = [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "plain"}, "context": "Old"},
        {"type": "document", "source": {"type": "content", "content": [text, text]}, "title": "T"},
        {"type": "search_result", "source": "https://a.example", "title": "A", "content": [text]},
        text,
    ]
    (await post(server, "messages", {"messages": [{"role": "user", "content": blocks}]})).raise_for_status()
    assert question(server) == (
        '<file name="">\nplain\n</file>\n\nOld\n\n<file name="T">\none\n\none\n</file>\n\n'
        '<search_result source="https://a.example" title="A">\none\n</search_result>\n\none'
    )


async def test_an_import_cannot_store_a_file(start_server):
    message = {"id": "a", "parent": "root", "role": "user", "content": [file_part(b"text")]}
    response = await (await start_server()).http.post(
        "/v1/sessions/s/import", json={"messages": [message], "head": "a"}
    )
    assert response.status_code == 400 and "not the file" in response.text
