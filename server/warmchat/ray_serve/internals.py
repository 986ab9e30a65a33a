"""What a replica must know, and Ray Serve has no public way to ask. Call these inside a replica."""

import ray
from ray.serve.context import _get_global_client


def proxy_host() -> str:
    """The address that Serve's proxies listen on. This waits for the controller."""
    client = _get_global_client()
    assert client
    return client.http_config.host or "0.0.0.0"


def is_stopping() -> bool:
    """Serve calls a replica's destructor only once its requests have ended, and gives it no earlier notice."""
    worker = ray.get_runtime_context().worker
    return bool(worker.actors[worker.actor_id]._replica_impl._shutting_down)
