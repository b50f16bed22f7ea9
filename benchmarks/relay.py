"""The least that a gateway on our libraries can do: `python relay.py PORT [DATABASE]`.

It passes each body on and its reply back. With a database, it first commits one synced row, as a hold must.
"""

import asyncio
import os
import sqlite3
import sys

import aiohttp
import uvloop
from aiohttp import web


async def main(port: int, path: str | None) -> None:
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    session = aiohttp.ClientSession(headers=headers, cookie_jar=aiohttp.DummyCookieJar())
    database = sqlite3.connect(path, isolation_level=None) if path else None
    if database:
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 250;"
            "CREATE TABLE holds (entry TEXT)"
        )

    async def relay(request: web.BaseRequest) -> web.Response:
        body = await request.read()
        if database:
            database.execute("INSERT INTO holds VALUES (?)", ("x" * 150,))
        async with session.post(url, data=body) as reply:
            return web.Response(body=await reply.read())

    runner = web.ServerRunner(web.Server(relay, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), sys.argv[2] if sys.argv[2:] else None))
