"""The one error that the console's actions raise. The API renders it as JSON and the pages as a message."""


class ConsoleError(Exception):
    """`param` names the field at fault, if one is."""

    def __init__(self, status: int, code: str, message: str, *, param: str | None = None, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(self.retry_after)} if self.retry_after else {}


def invalid(param: str, problem: str) -> ConsoleError:
    """`problem` completes a sentence that begins with the field's name."""
    return ConsoleError(400, "invalid_value", f"`{param}` {problem}.", param=param)


def not_found(what: str) -> ConsoleError:
    """The same whether the thing is unknown or another organization's."""
    return ConsoleError(404, "not_found", f"This organization has no such {what}.")


def ledger_away(consequence: str) -> ConsoleError:
    return ConsoleError(503, "ledger_unavailable", f"The ledger did not answer. {consequence}", retry_after=1)


def history_away() -> ConsoleError:
    message = "The history database did not answer. Budgets are still enforced. Try again shortly."
    return ConsoleError(503, "history_unavailable", message, retry_after=1)
