"""chDB allows one process in a directory, so a console lets commands use its engine through Unix sockets there."""

from runbreaker.history.database import Database


class Sharing:
    """Does nothing for a ClickHouse server, which commands reach by themselves."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def start(self) -> None:
        """Call once the database is migrated."""

    async def stop(self) -> None:
        """Call before the database is closed."""
