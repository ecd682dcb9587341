"""As much of ClickHouse's HTTP interface as the driver uses, in front of the chDB engine that the tests have open.

No ClickHouse server is needed to see what the driver sends for an http(s) DSN: TLS, the account, bound parameters.
"""

import asyncio
import re
from contextlib import asynccontextmanager

import chdb
from aiohttp import BasicAuth, web

_TRANSPORT = {
    "query",
    "query_id",
    "wait_end_of_query",
    "client_protocol_version",
    "database",
    "enable_http_compression",
}


@asynccontextmanager
async def http_front(directory, account, *, tls=None, port=0, seen=None):
    """Gives the port. Each statement is added to the list `seen`, with its options."""

    def run(sql, options):
        connection = chdb.connect(str(directory))
        try:
            connection.query(f"USE {options.get('database', 'default')}")
            parameters = {name[6:]: value for name, value in options.items() if name.startswith("param_")}
            settings = {n: v for n, v in options.items() if not n.startswith("param_") and n not in _TRANSPORT}
            if settings:
                connection.query("SET " + ", ".join(f"{name} = '{value}'" for name, value in settings.items()))
            form = re.search(r"FORMAT (\w+)\s*$", sql)
            return connection.query(sql, form[1] if form else "TabSeparated", params=parameters).bytes()
        finally:
            connection.close()

    async def answer(request):
        given = BasicAuth.decode(request.headers.get("Authorization", "Basic Og=="), "utf-8")
        if (given.login, given.password) != account:
            return failure(403, "Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)")
        options = dict(request.query)
        if request.content_type == "multipart/form-data":
            options |= await request.post()
            sql = options["query"]
        else:
            sql = f"{options.get('query', '')}\n{await request.text()}".strip()
        if seen is not None:
            seen.append((sql, options))
        try:
            return web.Response(body=await asyncio.to_thread(run, sql, options))
        except RuntimeError as error:
            return failure(500, str(error))

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def failure(status, text):
    return web.Response(status=status, text=text, headers={"X-ClickHouse-Exception-Code": re.search(r"\d+", text)[0]})
