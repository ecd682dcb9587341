"""Reaches ClickHouse: a server, chDB in this process, or the chDB that a console has open."""
