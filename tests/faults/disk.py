"""A disk that can be filled or lose its power: ext4 in a file, where this user may mount one."""

import errno
import fcntl
import os
import resource
import struct
import subprocess
from contextlib import contextmanager, suppress

from tests.support.processes import eventually

_BYTES = 1 << 30  # the file is sparse
_LOOP_DEVICE = 7
_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN, as the kernel's own crash tests use it


class Ext4:
    name = "ext4 on a loop device"
    can_lose_power = True

    def __init__(self, folder):
        self._folder, self._ballast = folder, folder / "ballast"
        self.image = folder.with_suffix(".ext4")

    def format(self):
        self.image.touch()
        os.truncate(self.image, _BYTES)
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", self.image], capture_output=True, check=True)

    def mount(self):
        subprocess.run(["mount", "-o", "loop", self.image, self._folder], capture_output=True, check=True)

    def fill(self, pid):
        with self._ballast.open("ab") as ballast:
            for size in 1 << 26, 1 << 20, 1 << 12:
                try:
                    while True:
                        os.posix_fallocate(ballast.fileno(), os.fstat(ballast.fileno()).st_size, size)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

    def free(self, pid):
        self._ballast.unlink()
        folder = os.open(self._folder, os.O_RDONLY)
        os.fsync(folder)  # or a power cut would bring the ballast back
        os.close(folder)

    def cut_power(self):
        """Drop all that was not synced. Kill the processes that use the disk first."""
        root = os.open(self._folder, os.O_RDONLY)
        try:
            device = os.fstat(root).st_dev
            if os.major(device) != _LOOP_DEVICE or device == self._folder.parent.stat().st_dev:
                raise RuntimeError(f"{self._folder} is not the harness's own disk")
            fcntl.ioctl(root, _SHUT_DOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(root)
        eventually(lambda: not subprocess.run(["umount", self._folder], capture_output=True, check=False).returncode)
        self.mount()


class FileLimit:
    """Fails every write to a file by that process and its children. Linux only."""

    name = "RLIMIT_FSIZE of 0, since this user may mount nothing"
    can_lose_power = False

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
    disk = Ext4(folder)
    try:
        disk.format()
        disk.mount()
    except (subprocess.CalledProcessError, FileNotFoundError):
        mounted = False
    else:
        mounted = True
    try:
        yield disk if mounted else FileLimit()
    finally:
        if mounted:  # lazily, since the console may outlive a killed `up` by a moment
            subprocess.run(["umount", "--lazy", folder], check=True)
