"""The errors that any layer may raise to stop a command with a plain message."""


class SetupError(Exception):
    """The process cannot go on as it is set up. The message names the cause and what to do, and is shown alone."""


class NewerSchemaError(Exception):
    """A later release wrote this message. Skipping it would lose it, so the reader must stop and be upgraded."""


class UpgradeNotAdoptedError(Exception):
    """A command needs a level that its partition has not adopted, and was not sent."""

    def __init__(self) -> None:
        super().__init__(
            "This needs an upgrade that the installation has not adopted yet, so nothing was done. "
            "Once every process is upgraded, the operator runs `runbreaker migrate --adopt`."
        )
