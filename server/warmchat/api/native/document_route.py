"""The HTTP route that gives a file's text, so that a client can show and check it before it sends it."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from warmchat.api.backend import Backend
from warmchat.api.native.guard import guarded, read_large_body
from warmchat.documents.text import BadDocument, marked
from warmchat.protocol.errors import Refusal


@guarded
async def read_document(request: Request, backend: Backend, owner: str) -> Response:
    """It touches no session and no model, so a bound token may use it too."""
    services = backend.services
    async with services.quota.files.of(owner):
        content = bytes(await read_large_body(request, backend.settings.max_file, "--max-file"))
        try:
            text = await services.documents.text_of(owner, content)
        except BadDocument as error:
            raise Refusal("invalid", str(error)) from None
    return JSONResponse({"type": "text", "text": marked(text, name=request.query_params.get("name", ""))})
