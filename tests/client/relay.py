"""A relay on loopback that passes requests to an edge and loses the replies it is told to."""

import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")) + b"\r\n"
        length = head.lower().partition(b"content-length: ")[2].partition(b"\r")[0]
        with socket.create_connection(self.server.target) as edge:
            edge.sendall(head + self.rfile.read(int(length or 0)))
            reply = edge.makefile("rb").read()
        self.server.requests += 1
        if not (self.server.losses and self.server.losses.pop(0)):
            self.wfile.write(reply)


@contextmanager
def relay(edge, losses=(), certificate=None):
    """`losses` says, for one request after another, whether its reply is lost."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.target, server.losses, server.requests = ("127.0.0.1", urlsplit(edge).port), list(losses), 0
        server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_address[1]}"
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
