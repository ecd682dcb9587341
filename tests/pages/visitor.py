"""Requests for pages without a browser, for what a browser would never send."""

import html
import re
from contextlib import closing
from http.client import HTTPConnection
from http.cookies import SimpleCookie
from urllib.parse import urlencode

from tests.support.console import Reply


class Visitor:
    def __init__(self, port, token=None):
        self.port, self.cookies, self.csrf = port, SimpleCookie(), ""
        if token:
            assert self.post("/sign-in", {"token": token}).status == 303
            self.csrf = re.search(r'name="csrf" value="(\w+)"', self.get("/keys").text)[1]

    def get(self, path, headers=None):
        return self.send("GET", path, None, headers)

    def post(self, path, fields=None, headers=None):
        return self.send("POST", path, urlencode({"csrf": self.csrf} | (fields or {})), headers)

    def open(self, path):
        """The form of a page, with what its hidden and text fields hold. Call it to send that with changes."""
        return self.form(path, self.get(path))

    def form(self, path, page):
        inputs = re.findall(r'<input type="(?:hidden|text)"[^>]*? name="([^"]*)"[^>]*? value="([^"]*)"', page.text)
        held = {name: html.unescape(value) for name, value in inputs}
        held = {name.removeprefix("was."): value for name, value in held.items() if name.startswith("was.")} | held
        return lambda **changes: self.post(path, held | changes)

    def words(self, path):
        """A page's text, without its markup."""
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", self.get(path).text)).split())

    def send(self, method, path, body, headers=None):
        cookie = "; ".join(f"{name}={morsel.value}" for name, morsel in self.cookies.items() if morsel.value)
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, {"Cookie": cookie} | (headers or {}))
            response = connection.getresponse()
            for line in response.headers.get_all("Set-Cookie", []):
                self.cookies.load(line)
            return Reply(response.status, response.headers, response.read().decode())
