"""`python -m tests.metering.route_table` writes the table of docs/routes.md from the providers' records."""

import re
from pathlib import Path

from runbreaker.metering.providers.routes import KINDS

PAGE = Path(__file__).parents[2] / "docs/routes.md"
HEAD = "| kind | method | path | cost |\n| --- | --- | --- | --- |\n"


def table():
    rows = {}
    for kind, provider in KINDS.items():
        for endpoint in provider.endpoints:
            cost = "metered" if endpoint.api else "[a batch](batches.md)" if endpoint.role == "submit" else "free"
            path = endpoint.path.replace("{v1}", "[/v1]").replace("{place}", "[/projects/P/locations/L]")
            rows.setdefault((kind, path, cost), []).append(endpoint.method)
    lines = (
        f"| `{kind}` | {', '.join(methods)} | `{path}` | {cost} |\n" for (kind, path, cost), methods in rows.items()
    )
    return HEAD + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(re.split(r"(?m)^\| kind \| method", PAGE.read_text())[0] + table())
