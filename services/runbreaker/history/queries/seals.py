"""A seal is the point in an organization's chain up to which retention has replaced the receipts by daily totals."""

from msgspec import Struct

from runbreaker.history.clickhouse.database import UP_TO_DATE, Database


class Seal(Struct, frozen=True):
    """The last receipt that retention deleted. The defaults are the start of the chain."""

    seq: int = 0
    hash: str = ""
    recorded_at: int = 0


async def latest_seal(database: Database, org_id: str) -> Seal:
    rows = await database.rows(
        Seal,
        "SELECT seq, hash, recorded_at FROM runbreaker.seals WHERE org_id = {org_id:String} ORDER BY seq DESC LIMIT 1"
        + UP_TO_DATE,
        {"org_id": org_id},
    )
    return next(iter(rows), Seal())
