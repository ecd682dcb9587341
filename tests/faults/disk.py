"""A disk that can be filled: a small tmpfs where this user may mount one, and else a limit on the size of files."""

import errno
import resource
import subprocess
from contextlib import contextmanager, suppress


class Tmpfs:
    name = "a tmpfs with no free block"

    def __init__(self, folder):
        self._ballast = folder / "ballast"

    def fill(self, pid):
        with self._ballast.open("ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self, pid):
        self._ballast.unlink()


class FileLimit:
    """Fails every write to a file by that process and its children. Linux only."""

    name = "RLIMIT_FSIZE of 0"

    def fill(self, pid):
        self._limit(pid, 0)

    def free(self, pid):
        self._limit(pid, resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    def _limit(self, pid, size):
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        for child in children_of(pid):
            self._limit(child, size)


def children_of(pid):
    return [*map(int, subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, check=False).stdout.split())]


@contextmanager
def small_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=512m,mode=700", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        yield FileLimit()
        return
    try:
        yield Tmpfs(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)  # the console may outlive a killed `up` by a moment
