"""The errors that any layer may raise to stop a command with a plain message."""


class SetupError(Exception):
    """The process cannot go on as it is set up. The message names the cause and what to do, and is shown alone."""


class NewerSchemaError(Exception):
    """A later release wrote this message. Skipping it would lose it, so the reader must stop and be upgraded."""
