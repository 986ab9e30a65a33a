"""A replica's settings, from the config file and from the variables of its node."""

import re
from collections.abc import Mapping
from typing import Any, get_origin

from warmchat.cli import parse_settings
from warmchat.errors import StartupError
from warmchat.settings import Settings


def _variables(environment: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: text.split() if get_origin(field.annotation) is list else text
        for name, field in Settings.model_fields.items()
        if (text := environment.get(f"WARMCHAT_{name.upper()}"))
    }


def _secrets_in(arguments: Mapping[str, Any]) -> list[str]:
    has_password = re.search(r"@|password=", str(arguments.get("redis_url")))
    return [name for name in ("api_key", "jwt_secret") if arguments.get(name)] + (["redis_url"] if has_password else [])


def replica_settings(arguments: Mapping[str, Any], environment: Mapping[str, str], host: str, cpus: float) -> Settings:
    """The file wins, as a flag does. The access rules go by `host`, which must be where the proxy really listens."""
    if misplaced := sorted({"host", "port"} & set(arguments)):
        raise StartupError(f"{misplaced[0]}: on Ray Serve this belongs under http_options, not args")
    if secrets := _secrets_in(arguments):
        raise StartupError(
            f"{secrets[0]}: Ray writes args to its logs, so choose a new secret, and set it as "
            f"WARMCHAT_{secrets[0].upper()} instead"
        )
    settings = parse_settings({"threads": max(1, int(cpus)), **_variables(environment), **arguments, "host": host})
    if not settings.redis_url:
        raise StartupError("replicas share their sessions through Redis: set WARMCHAT_REDIS_URL")
    return settings
