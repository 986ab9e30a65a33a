"""HAProxy on loopback with docker/haproxy.cfg, in front of replicas on the given ports."""

import csv
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.redis_server import free_port

CONFIG = Path(__file__).parents[2] / "docker" / "haproxy.cfg"
PATIENCE = 60


class HaProxy:
    """It counts a replica as up until a check fails, so entering it does not wait for any."""

    program = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")

    def __init__(self, folder, ports):
        self.port, self.log, self._ports = free_port(), folder / "haproxy.log", list(ports)
        self.url, self.http_url = f"ws://127.0.0.1:{self.port}", f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        variables = {
            "PROXY_BIND": f"127.0.0.1:{self.port}",
            "PROXY_CONNECTIONS": "400",  # fits the usual limit of 1,024 open files
            "PROXY_REPLICAS": f"127.0.0.1:{self._ports[0]}",
            "PROXY_MOST_REPLICAS": str(len(self._ports)),
        }
        with ExitStack() as cleanup:
            # Not in `folder`, as a socket's path is limited to about 100 bytes.
            self._console = f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/console"
            command = [self.program, "-W", "-db", "-S", self._console, "-f", CONFIG]
            with self.log.open("ab") as log:
                self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
            cleanup.callback(self.process.wait)
            cleanup.callback(self.process.terminate)
            self._await_start()
            # In a deployment DNS fills the slots, with one port on many addresses.
            for slot, port in enumerate(self._ports, 1):
                for backend in ("ready", "alive"):
                    self._ask(f"set server {backend}/replica{slot} addr 127.0.0.1 port {port}")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def states(self):
        """What the checks of /ready say of each port: UP, NOLB (it keeps its clients, but gets no more) or DOWN."""
        rows = csv.DictReader(self._ask("show stat ready 4 -1").splitlines())
        return {port: row["status"].split()[0] for port, row in zip(self._ports, rows, strict=True)}

    def _await_start(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if "Uptime" in self._ask("show info"):
                    return
            time.sleep(0.02)
        raise AssertionError(self.log.read_text())

    def _ask(self, command):
        with socket.socket(socket.AF_UNIX) as console:
            console.settimeout(PATIENCE)
            console.connect(self._console)
            console.sendall(f"@1 {command}\n".encode())
            console.shutdown(socket.SHUT_WR)
            with console.makefile() as answer:
                return answer.read().strip()
