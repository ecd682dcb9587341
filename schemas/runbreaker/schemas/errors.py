"""The error that any layer may raise to stop a command with a plain message."""


class SetupError(Exception):
    """The process cannot go on as it is set up. The message names the cause and what to do, and is shown alone."""
