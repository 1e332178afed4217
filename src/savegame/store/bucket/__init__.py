"""An object store: the few requests that a mirror needs, with patience for a store that is busy."""

from __future__ import annotations

import copy
import logging
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from savegame.errors import MirrorError
from savegame.policy.quantities import format_duration
from savegame.store.bucket import forking
from savegame.store.bucket.client import BusyError

log = logging.getLogger("savegame")

PATIENCE_SECONDS = 300.0
_FIRST_ANSWER_SECONDS = 30.0  # a store that has never answered is more likely misnamed than busy
_NOTICE_SECONDS = 15.0
_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "adl", "abfs", "abfss", "file")


def is_url(value: Any) -> bool:
    return isinstance(value, str) and re.match(r"[A-Za-z][A-Za-z0-9]+://", value) is not None


class Bucket:
    """A prefix in a store. A missing object is FileNotFoundError, and any other failure is MirrorError."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self.url = _checked(url)
        self._connection = forking.Connection(self.url, dict(options or {}))
        self._patience = PATIENCE_SECONDS
        self._answered = False
        self._next_notice = 0.0

    def with_patience(self, seconds: float) -> Bucket:
        """Return the same store, where a request that is turned away for now is repeated for this long."""
        other = copy.copy(self)
        other._patience = seconds
        return other

    def _patiently(self, request: str, *arguments: Any) -> Any:
        """Make a request, and repeat it while the store is busy and patience lasts."""
        patience = self._patience if self._answered else min(self._patience, _FIRST_ANSWER_SECONDS)
        started = time.monotonic()
        while True:
            try:
                answer = self._connection.call(request, *arguments)
            except BusyError as error:  # the client has paused between its own tries
                now = time.monotonic()
                if now - started >= patience:
                    raise MirrorError(str(error)) from None
                if now >= self._next_notice:
                    self._next_notice = now + _NOTICE_SECONDS
                    left = format_duration(started + patience - now)
                    log.warning("%s. Trying again for up to %s.", str(error).rstrip("."), left)
            else:
                self._answered = True
                return answer

    def list(self, folder: str) -> dict[str, tuple[int, Any]]:
        """Return by name the size of each object in a folder, and a version that changes when it is replaced."""
        found: dict[str, tuple[int, Any]] = self._patiently("list", folder)
        return found

    def get(self, key: str, start: int, stop: int) -> bytes:
        """Return bytes `start` to `stop` of an object."""
        data: bytes = self._patiently("get", key, start, stop) if start < stop else b""
        return data

    def put(self, key: str, chunks: Iterable[bytes], nbytes: int) -> None:
        """Write an object. It appears whole, and not at all if `chunks` raises. A busy store is not tried again."""
        self._connection.call("put", key, iter(chunks), nbytes)

    def create(self, key: str, data: bytes) -> None:
        """Write an object unless there is one. Read it to learn whose it is: a lost answer looks like a lost race."""
        self._patiently("create", key, data)

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            self._connection.call("delete", keys)

    def rename(self, key: str, target: str) -> None:
        self._connection.call("rename", key, target)


def _checked(url: Any) -> str:
    """Return a store's URL without a slash at the end. Raise ValueError if it is unusable or holds credentials."""
    if not is_url(url) or urlsplit(url).scheme not in _SCHEMES:
        raise ValueError('A store is named by a URL such as "s3://bucket/prefix"; gs://, az:// and file:// work too.')
    parts = urlsplit(url)
    if parts.query or parts.fragment or (":" in parts.netloc and "@" in url):  # a secret may hold a slash
        raise ValueError("The URL must hold no credentials or query. Give them as options, or in the environment.")
    return str(url.rstrip("/"))
