"""Who changed what."""

from typing import Final

from aiohttp import web

from runbreaker.console.pages import sentences
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.history.receipts import changes

PAGE_SIZE: Final = 50


async def changes_page(visit: Visit) -> web.Response:
    page = await changes(visit.database, visit.member.org_id, cursor=visit.query("cursor"), limit=PAGE_SIZE)
    rows = [(receipt, *sentences.change(visit, receipt)) for receipt in page.data]
    return visit.render("changes.html", rows=rows, next_cursor=page.next_cursor)


ROUTES = [PageRoute("/changes", changes_page)]
