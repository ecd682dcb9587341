"""Decides whether a statement only reads the database.

ClickHouse's readonly=1 is the first guard. But under it chDB still honours INTO OUTFILE, file() and DESCRIBE of a
file, with the rights of its process. So the statement is also checked here, as ClickHouse's own parser writes it out.
"""

import re
from collections.abc import Collection
from itertools import pairwise
from typing import Final

from runbreaker.history.clickhouse.clients import QueryError

_TOKEN: Final = re.compile(r"""'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|"(?:[^"\\]|\\.)*"|\w+|\S""", re.DOTALL)
_READS: Final = frozenset({"SELECT", "WITH", "(", "SHOW", "DESCRIBE", "EXPLAIN", "EXISTS"})
_DESCRIBE: Final = re.compile(r"DESCRIBE TABLE ((runbreaker|system)\.)?\w+")
# format() is also an ordinary function.
_HARMLESS: Final = frozenset({"numbers", "generateseries", "generate_series", "view", "zeros", "format"})


def check_read_only(formatted: str, table_functions: Collection[str]) -> None:
    """Raise QueryError unless the statement, as given by formatQuery, stays inside the database."""
    tokens = _TOKEN.findall(formatted)
    if tokens[0] not in _READS:
        raise QueryError(f"{tokens[0]} was not run: only SELECT, SHOW, DESCRIBE and EXPLAIN are allowed here.")
    if tokens[0] == "DESCRIBE" and not _DESCRIBE.fullmatch(formatted):
        raise QueryError("DESCRIBE takes only the name of a table here, as in DESCRIBE receipts.")
    outside = {name.lower() for name in table_functions} - _HARMLESS
    for token, following in pairwise([*tokens, ""]):
        name = token.strip('`"').lower()
        if (token, following) == ("INTO", "OUTFILE"):
            raise QueryError("INTO OUTFILE is not allowed here. Redirect the command's output instead.")
        if token == "FORMAT" and following.isidentifier():
            raise QueryError("FORMAT is not allowed here. The output is a table, or JSON with --json.")
        if name == "file" or (name in outside and following == "("):  # APPLY calls a function by its bare name
            raise QueryError(f"{name}() is not allowed here: a query may read the history's tables only.")
