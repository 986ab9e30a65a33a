"""The one way from a request to its caller. A token that is bound to an assistant opens only the routes listed here."""

from starlette.requests import HTTPConnection

from warmchat.api.auth import Identity
from warmchat.api.backend import backend_of
from warmchat.assistants.binding import Binding
from warmchat.protocol.errors import Refusal

# As app.py writes them. Each such route keeps to the caller's binding: see `binding_of`.
BOUND_ROUTES = frozenset(
    {
        "/v1/identity",
        "/v1/usage",
        "/v1/documents",
        "/v1/sessions",
        "/v1/sessions/{id}",
        "/v1/sessions/{id}/summary",
        "/v1/sessions/{id}/fork",
        "/v1/sessions/{id}/messages/{message}",
        "/v1/sessions/{id:path}",
    }
)


async def caller_of(connection: HTTPConnection, token: str | None) -> Identity:
    """Raises `BadToken`, `KeysUnavailable` or `Refusal`."""
    backend = backend_of(connection)
    identity = await backend.auth.identify(token)
    if identity.assistant and connection.scope["route"].path not in BOUND_ROUTES:
        raise Refusal("forbidden", "this token is bound to an assistant, so it can use only /v1/sessions")
    connection.state.binding = identity.assistant and backend.services.assistants.binding(identity.assistant)
    return identity


def binding_of(connection: HTTPConnection) -> Binding | None:
    """None for an unrestricted caller. It fails if `caller_of` has not been called."""
    binding: Binding | None = connection.state.binding
    return binding
