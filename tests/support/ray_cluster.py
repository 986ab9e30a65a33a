"""Ray Serve with docker/ray-serve.yaml, in namespaces of its own where there is only loopback."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import yaml
from huggingface_hub.constants import HF_HOME

from tests.support.redis_server import free_port
from tests.support.servers import PATIENCE, REPOSITORY

CONFIG = REPOSITORY / "docker" / "ray-serve.yaml"
# Ray's ports take anyone's code. The process namespace ends all that Ray started, however the run ends.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"', "sh"),
]


def can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"] and os.getppid() == 1


def run_isolated(module, *arguments, **options):
    return subprocess.run([*ISOLATED, sys.executable, "-m", module, *arguments], cwd=REPOSITORY, **options)


def naming_its_process(app):
    """Add an x-pid header to the app's answers, which tells replicas apart."""

    def middleware(inner):
        async def named(scope, receive, send):
            async def sign(message):
                if message["type"] in ("http.response.start", "websocket.accept"):
                    message = message | {"headers": [*message.get("headers", []), (b"x-pid", b"%d" % os.getpid())]}
                await send(message)

            await inner(scope, receive, sign)

        return named

    app.add_middleware(middleware)
    return app


def _config(port, builder, arguments):
    """The shipped file, for two replicas on one CPU each."""
    config = yaml.safe_load(CONFIG.read_text())
    config["http_options"]["port"] = port
    [application] = config["applications"]
    application |= {"import_path": builder, "args": arguments}
    application["deployments"][0]["ray_actor_options"] = {"num_gpus": 0, "num_cpus": 1}
    return config


@contextmanager
def ray_serve(builder, arguments, variables):
    """Yields the port of Serve's proxy, while the replicas are still starting."""
    assert is_isolated(), "Ray runs only under run_isolated"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        home, port = Path(name), free_port()
        # Without this file, Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        (home / "serve.yaml").write_text(yaml.safe_dump(_config(port, builder, arguments)))
        for inherited in [name for name in os.environ if name.startswith(("WARMCHAT_", "RAY_"))]:
            del os.environ[inherited]
        os.environ |= variables | {
            "HOME": name,
            "HF_HOME": HF_HOME,
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # by default 15, at which other tests would starve the replicas
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # one node on loopback, with no search for its own address
        }
        import ray  # which reads the variables
        from ray.serve.scripts import cli

        ray.init(
            "local", num_cpus=2, num_gpus=0, object_store_memory=100 << 20, include_dashboard=False, _temp_dir=name
        )
        try:
            cli.main(["run", "--non-blocking", str(home / "serve.yaml")], standalone_mode=False)
            yield port
        finally:
            ray.shutdown()


def _running_replicas():
    from ray import serve

    application = serve.status().applications["warmchat"]
    assert application.status != "DEPLOY_FAILED", application
    return sum(deployment.replica_states.get("RUNNING", 0) for deployment in application.deployments.values())


async def both_replicas(proxy):
    """Wait until two run, and HAProxy has seen them."""
    async with asyncio.timeout(5 * PATIENCE):
        while await asyncio.to_thread(_running_replicas) != 2 or set(proxy.states().values()) != {"UP"}:
            await asyncio.sleep(0.2)
