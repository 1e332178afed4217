"""Every error that savegame raises, apart from ValueError and TypeError for wrong arguments."""

from __future__ import annotations

import errno

# torch, JAX and zstandard have no class for it, or not on every device.
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory", "RESOURCE_EXHAUSTED", "ALLOC_FAILED")


class SavegameError(Exception):
    """Base class of savegame's errors."""


class CorruptCheckpointError(SavegameError):
    """A checkpoint is damaged or malformed.

    Args:
        message: What is wrong.
        item: The damaged item, if it is known. It is also an attribute.
        file: The damaged file's path in the checkpoint, if it is known. It is also an attribute.
    """

    def __init__(self, message: str, *, item: str | None = None, file: str | None = None) -> None:
        super().__init__(message)
        self.item = item
        self.file = file


class FormatVersionError(SavegameError):
    """A checkpoint was written in a newer format than this release reads."""


class CheckpointNotFoundError(SavegameError, LookupError):
    """The checkpoint, run or item that was asked for does not exist."""


class StateMismatchError(SavegameError):
    """A checkpoint does not fit the live objects."""


class UnsupportedValueError(SavegameError):
    """A value cannot be stored, or an item cannot be restored in place."""


class SaveFailedError(SavegameError):
    """A save did not reach the disk. Earlier checkpoints are intact."""


class RunLockedError(SavegameError):
    """Another process is writing to this run."""


class MirrorError(SavegameError):
    """An object store cannot be reached or refuses a request. This says nothing of the checkpoints in it."""


class Interrupted(SystemExit):
    """A signal asked the run to stop. The exit code is 128 plus the signal's number.

    Args:
        signal: The signal's number. It is also an attribute.
        step: The step from which a restart continues. It is also an attribute.
    """

    def __init__(self, signal: int, step: int | None = None) -> None:
        super().__init__(128 + signal)
        self.signal = signal
        self.step = step


def missing_extra(purpose: str, extra: str, *packages: str) -> ImportError:
    """Return the error for optional packages that are not installed.

    Its command names the packages and not `savegame[extra]`, which pip might look for under that name.
    """
    return ImportError(
        f"{purpose} needs {' and '.join(packages)}, from savegame's extra {extra!r}: pip install {' '.join(packages)}"
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return True if this error, or one that caused it, says that memory has run out on the host or on a device."""
    while error is not None:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return True
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            return True
        is_worded = isinstance(error, RuntimeError) or type(error).__name__ == "ZstdError"
        if is_worded and any(words in str(error) for words in _OUT_OF_MEMORY):
            return True
        error = error.__cause__
    return False


def raise_if_out_of_memory(error: BaseException, what: str) -> None:
    """Keep a lack of memory from being taken for damage or a misfit. `what` names what was being read."""
    if is_out_of_memory(error):
        while error.__cause__ is not None and isinstance(error, SavegameError):
            error = error.__cause__
        raise SavegameError(
            f"{what} cannot be allocated now: {type(error).__name__}: {error!s:.400}\n"
            "This is no sign of damage, and nothing was deleted. Free some memory, and start again."
        ) from error


def unsupported(path: str, problem: str) -> UnsupportedValueError:
    """Return the error for the value at `path`, which may be empty."""
    return UnsupportedValueError(f"{path}: {problem}" if path else problem)
