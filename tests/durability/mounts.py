"""Small real filesystems for tests that run as root. Each is unmounted when its block ends."""

import fcntl
import os
import shutil
import struct
import subprocess
from contextlib import contextmanager

_EXT4_IOC_SHUTDOWN = 0x8004587D
_WITHOUT_FLUSHING_THE_LOG = 2


class Unavailable(Exception):
    """This machine or user cannot mount."""


def _run(*command):
    if os.geteuid() != 0:
        raise Unavailable("not root")
    program = shutil.which(command[0], path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if program is None:
        raise Unavailable(f"{command[0]} is not installed")
    return subprocess.run([program, *map(str, command[1:])], capture_output=True, text=True, check=True).stdout.strip()


def _first(*command):
    """Root in a container may still lack the right."""
    try:
        return _run(*command)
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"not root enough: {error.stderr.strip()}") from None


@contextmanager
def tmpfs(path, size):
    """Yields a function that changes the mount's options."""
    path.mkdir()
    _first("mount", "-t", "tmpfs", "-o", f"size={size}", "savegame-test", path)
    try:
        yield lambda options: _run("mount", "-o", f"remount,{options}", path)
    finally:
        _run("umount", "--lazy", path)


def assert_on_own_device(fd, device, mount_point):
    """Shutting down any other filesystem would take the machine with it. Holds under `python -O` too."""
    found = os.fstat(fd).st_dev
    if found != os.stat(device).st_rdev or found in (os.stat("/").st_dev, os.stat(mount_point.parent).st_dev):
        raise AssertionError(f"{mount_point} is not the filesystem on {device}")


class LoopDisk:
    def __init__(self, device, path):
        self.device, self.path = device, path

    def cut_power(self):
        """From now on nothing reaches the device, neither cached data nor the journal."""
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            assert_on_own_device(fd, self.device, self.path)
            fcntl.ioctl(fd, _EXT4_IOC_SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING_THE_LOG))
        finally:
            os.close(fd)

    def reboot(self):
        _run("umount", self.path)
        _run("mount", "-t", "ext4", self.device, self.path)


@contextmanager
def loop_ext4(folder, nbytes=192 << 20):
    image, path = folder / "ext4.img", folder / "mounted"
    path.mkdir()
    try:
        with image.open("xb") as file:
            file.truncate(nbytes)
        _run("mkfs.ext4", "-q", "-b", "4096", image)
        device = _first("losetup", "--find", "--show", image)
        try:
            _first("mount", "-t", "ext4", device, path)
            yield LoopDisk(device, path)
        finally:
            try:
                if os.path.ismount(path):
                    _run("umount", "--lazy", path)
            finally:
                _run("losetup", "--detach", device)
    finally:
        image.unlink(missing_ok=True)
