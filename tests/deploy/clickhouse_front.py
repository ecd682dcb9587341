"""Enough of ClickHouse's HTTP interface for clickhouse-connect, over the real engine in chDB.

With it the roles use their http:// DSN, user and password. It shows nothing about a real server's own behaviour.
Run as `python -m tests.deploy.clickhouse_front PORT DIR`, with CLICKHOUSE_USER and CLICKHOUSE_PASSWORD set.
"""

import os
import re
import sys
from pathlib import Path

import chdb
from aiohttp import encode_basic_auth, web

INSERT = re.compile(rb"(INSERT INTO [^\n]+?) FORMAT (\w+)\n(.*)", re.DOTALL)


def serve(port, folder):
    engine = chdb.connect(str(folder / "engine"))
    account = encode_basic_auth(os.environ["CLICKHOUSE_USER"], os.environ["CLICKHOUSE_PASSWORD"])

    async def answer(request):
        if request.headers.get("Authorization") != account:
            return web.Response(status=403, text="Code: 516. Authentication failed.")
        fields, body = dict(request.query), b""
        if request.content_type == "multipart/form-data":
            fields |= await request.post()
        else:
            body = await request.read()
        sql = "\n".join([fields.get("query", ""), ""]).lstrip().encode() + body
        if insert := INSERT.match(sql):
            (folder / "rows").write_bytes(insert[3])
            sql = b"%s FROM INFILE '%s' FORMAT %s" % (insert[1], bytes(folder / "rows"), insert[2])
        parameters = {name[6:]: value for name, value in fields.items() if name.startswith("param_")}
        try:
            return web.Response(body=engine.query(sql.decode(), "TabSeparated", params=parameters).bytes())
        except RuntimeError as error:
            return web.Response(status=500, text=str(error))

    app = web.Application(client_max_size=1 << 26)
    app.router.add_route("*", "/", answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None)


if __name__ == "__main__":
    serve(int(sys.argv[1]), Path(sys.argv[2]))
