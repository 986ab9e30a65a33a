"""`POST /v1/documents` gives the text that a file becomes in a message."""

from tests.support.pdf import filled_form, pdf
from tests.support.wire import Wire
from warmchat.client import file_part


async def read(server, data, name="a.x", **more):
    return await server.http.post("/v1/documents", params={"name": name}, content=data, timeout=60, **more)


async def test_it_gives_the_part_that_a_send_would_store_and_stores_nothing(start_server):
    server, name = await start_server(max_frame="64KB"), 'é "&.x'
    files = [filled_form("Name:", "Ada"), "\ufeffCafé\r\nRoom 4".encode()]
    parts = [(await read(server, data, name)).json() for data in files]
    assert "Name:\nAda" in parts[0]["text"] and not (await server.http.get("/v1/sessions")).json()["sessions"]
    wire = await Wire.open(server)
    await wire.turn([file_part(data, name) for data in files], max_tokens=1)
    assert wire.events[0]["messages"][0]["content"] == parts
    larger_than_a_frame = files[0] + b"\n" * 100_000
    assert (await read(server, larger_than_a_frame, name)).json() == parts[0]


async def test_it_keeps_to_the_limits_and_needs_a_token(start_server):
    server = await start_server(api_key=["key"], max_file="100KB", max_frame="64KB", max_pdf_pages=1)
    assert (await read(server, b"text")).status_code == 401
    for data, words in [
        (b"x" * 200_000, "--max-file"),
        (b"x" * 80_000, "--max-frame"),
        (pdf("one", "two"), "--max-pdf-pages"),
        ("café".encode("cp1252"), "save it as UTF-8"),
        (b"", "it is empty"),
    ]:
        refusal = await read(server, data, headers={"Authorization": "Bearer key"})
        assert refusal.status_code == 400 and words in refusal.json()["message"]
