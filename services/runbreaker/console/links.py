"""The addresses of the console's pages, for the pages themselves and for Slack messages."""

from urllib.parse import quote, urlencode


def url(path: str, /, **query: object) -> str:
    """Ids travel in the query, never the path: a browser rewrites a segment such as `..`, however escaped."""
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given, quote_via=quote)}" if given else path
