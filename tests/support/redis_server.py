"""A Redis of the tests' own."""

import shutil
import socket
import subprocess
import time

import redis


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RedisServer:
    program = shutil.which("redis-server")

    def __init__(self, folder, appendfsync="no"):
        """With `no`, a write is in the file before it is answered, so a kill loses nothing. With `everysec`, Redis's
        default, answered writes stay in its memory for up to two seconds while a busy disk holds up an fsync."""
        self.folder, self.port, self._appendfsync = folder, free_port(), appendfsync
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True, retry=None)
        self.start()

    def start(self):
        flags = ["--port", str(self.port), "--bind", "127.0.0.1", "--dir", str(self.folder), "--appendonly", "yes"]
        flags += ["--appendfsync", self._appendfsync, "--save", ""]
        self.process = subprocess.Popen([self.program, *flags], stdout=subprocess.DEVNULL)
        for _ in range(1000):
            try:
                self.client.dbsize()
                return
            except redis.RedisError:
                time.sleep(0.02)
        raise AssertionError("Redis did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()
