"""Small pictures that a test can tell apart, and a web server for them on loopback."""

import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


def encoded(image, kind="PNG", **options):
    saved = io.BytesIO()
    image.save(saved, kind, **options)
    return saved.getvalue()


def numbered(number):
    """A PNG whose number `number_of` gives."""
    return encoded(Image.new("RGB", (8, 6), (number % 256, number // 256, 7)))


def number_of(picture):
    low, high, _ = picture.open().getpixel((0, 0))
    return low + 256 * high


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        answer = self.server.files.get(self.path.partition("?")[0])
        self.send_response(404 if answer is None else 302 if isinstance(answer, str) else 200)
        if isinstance(answer, str):
            self.send_header("Location", answer)
        self.end_headers()
        if isinstance(answer, bytes):
            self.wfile.write(answer)

    def log_message(self, *_):
        pass


@contextmanager
def picture_server():
    """Its `files` are bytes, or an address to redirect to, by path. `asked` lists the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.asked, server.address = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
