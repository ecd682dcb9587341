"""Keeps what runbreaker stores from the machine's other users, whatever the umask or an earlier release left."""

import os
from contextlib import suppress
from pathlib import Path


def make_private(path: Path) -> None:
    """Take all rights from group and others, if the path exists. One that another user owns is theirs to set."""
    with suppress(FileNotFoundError, PermissionError):
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o7700)


def make_private_folder(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    make_private(path)


def create_files_privately() -> None:
    """For the whole process, since chDB and RocksDB choose their files' modes themselves."""
    os.umask(0o077)
