"""A webhook endpoint on loopback that records what it is sent and answers as told."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Post(NamedTuple):
    headers: dict
    body: bytes
    status: int

    @property
    def run_id(self):
        return json.loads(self.body)["data"]["run_id"]


class Receiver:
    """Answers with each of `statuses` in turn and then with `status`, once `answering` is set."""

    def __init__(self):
        self.posts, self.statuses, self.status, self.location = [], [], 204, None
        self.retry_after = None
        self.answering = threading.Event()
        self.answering.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status = receiver.statuses.pop(0) if receiver.statuses else receiver.status
                receiver.posts.append(Post(dict(self.headers), body, status))
                receiver.answering.wait()
                self.send_response(status)
                if receiver.location:
                    self.send_header("Location", receiver.location)
                if receiver.retry_after:
                    self.send_header("Retry-After", receiver.retry_after)
                self.end_headers()

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/hook"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def accepted(self):
        return [post.run_id for post in self.posts if post.status < 300]

    def close(self):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()
