"""A web site on loopback, served from a folder."""

import functools
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Site(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder))
        self._folder, self.url = folder, f"http://127.0.0.1:{self.server_port}/"

    def put(self, name, html):
        (self._folder / name).write_text(html)
