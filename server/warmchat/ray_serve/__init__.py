"""The app on Ray Serve. A config file names `warmchat.ray_serve:build` as its import path."""

from typing import TYPE_CHECKING, Any

from warmchat.app import create_app

if TYPE_CHECKING:
    from ray.serve import Application


def build(arguments: dict[str, Any]) -> "Application":
    """`arguments` are fields of `Settings`. Each replica reads the variables itself, so secrets stay on their nodes."""
    from warmchat.ray_serve.replica import bind  # Ray is an extra

    return bind(arguments, create_app)
