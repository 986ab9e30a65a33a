"""A TCP relay on loopback that can cut its connections, as a bad network would."""

import asyncio
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._port, self._links = port, set()
        self.deaf = False  # True loses what the server says
        self._delayed = {}  # by a connection's writer to the server, what its client has said since `delay`
        self.is_refusing = False  # True closes each new connection
        self.connections = 0  # so far
        self.refused = 0

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = f"ws://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()
        await asyncio.sleep(0.01)

    def cut(self):
        """Returns how many connections there were."""
        links, self._links, self.deaf = self._links, set(), False
        for link in links:
            for writer in link:
                writer.transport.abort()
        return len(links)

    def delay(self):
        """Keep back what the present connections' clients say, and that they close, until `deliver`."""
        self._delayed = {server_writer: bytearray() for _, server_writer in self._links}

    def cut_clients(self):
        for client_writer, _ in self._links:
            client_writer.transport.abort()

    def deliver(self):
        delayed, self._delayed = self._delayed, {}
        for server_writer, data in delayed.items():
            server_writer.write(data)

    @property
    def delayed_bytes(self):
        return sum(map(len, self._delayed.values()))

    async def _relay(self, client_reader, client_writer):
        try:
            if self.is_refusing:
                self.refused += 1
                raise ConnectionRefusedError
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port)
        except OSError:
            client_writer.close()
            return
        self.connections += 1
        self._links.add(link := (client_writer, server_writer))
        await asyncio.gather(self._pump(client_reader, server_writer), self._pump(server_reader, client_writer, True))
        self._links.discard(link)

    async def _pump(self, reader, writer, from_server=False):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer in self._delayed:
                    self._delayed[writer] += data
                elif not (from_server and self.deaf):
                    writer.write(data)
        if writer not in self._delayed:
            writer.close()
