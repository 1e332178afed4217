"""Requests through obstore, with errors that hold no credentials."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from savegame.errors import MirrorError, missing_extra
from savegame.store.bucket import aws

log = logging.getLogger("savegame")

_SECRET_NAME = re.compile(r"key|secret|token|password|sas|credential", re.IGNORECASE)
_CLIENT = {"connect_timeout": "5s", "timeout": "10m"}
_WITHOUT_UPLOAD = {"read_timeout": "30s"}  # its clock runs while a request is being sent
_RETRY_SECONDS = 3.0  # obstore cannot be interrupted, so longer waits are made of several requests
_PART_BYTES = 16 << 20  # of a multipart upload, which may have 10,000 parts
_PROBE, _PROBE_ROUNDS = "probe", 8


class BusyError(MirrorError):
    """A failure of a kind that passes: a 503, a broken connection, or no answer."""


class Client:
    """The connection that does the work of the `Bucket` methods of the same names."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = url
        settings = _settings(options)
        self._secrets = [text for name, text in settings.items() if _SECRET_NAME.search(name) and type(text) is str]
        try:
            from obstore import exceptions, store
        except ImportError:
            raise missing_extra(url, "mirror", "obstore") from None
        self._errors = exceptions
        self._conditional = True
        options = without_retries = for_uploads = dict(options)
        if not url.startswith("file:"):
            for_uploads = _for_network(url, options)
            options = {**for_uploads, "client_options": {**_WITHOUT_UPLOAD, **for_uploads["client_options"]}}
            without_retries = {**options, "retry_config": {"max_retries": 0}}
        with self._request("be opened"):
            self._store: Any = store.from_url(url, **options)
            self._store_for_uploads: Any = store.from_url(url, **for_uploads)
            self._store_without_retries: Any = store.from_url(url, **without_retries)

    @contextmanager
    def _request(self, action: str, key: str | None = None) -> Iterator[None]:
        """Turn obstore's errors into MirrorError or BusyError, or into FileNotFoundError if `key` is missing."""
        started = time.monotonic()
        try:
            yield
        except (OSError, NotImplementedError, self._errors.BaseError) as error:
            if key is not None and isinstance(error, FileNotFoundError | self._errors.NotFoundError):
                raise FileNotFoundError(key) from None
            # obstore gives a 503 and a 400 one type. But it retries only what may pass, and fails at once otherwise.
            busy = isinstance(error, self._errors.GenericError) and time.monotonic() - started >= _RETRY_SECONDS
            # Not chained: the original may quote a signed request.
            raise (BusyError if busy else MirrorError)(f"{self._url} cannot {action}: {self._summary(error)}") from None

    def _summary(self, error: Exception) -> str:
        """Return an error's text on one line, without secrets, signed queries or XML."""
        text = str(error).partition("\n\nDebug source")[0]
        code = re.search(r"<Code>(\w+)</Code>", text)
        text = re.sub(r"\?\S+", "", text.partition("<")[0])
        text = re.sub(r"//[^/\s]*@", "//", text)
        text = re.sub(r", max_retries: \d+, retry_timeout: \S+", "", text)
        for secret in self._secrets:
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return " ".join([*text.split(), *(code.groups() if code else ())])

    def list(self, folder: str) -> dict[str, tuple[int, Any]]:
        with self._request("be listed"):
            found = self._store.list(folder, chunk_size=1000).collect()
        return {
            meta["path"][len(folder) + 1 :]: (meta["size"], (meta["e_tag"], meta["last_modified"])) for meta in found
        }

    def get(self, key: str, start: int, stop: int) -> bytes:
        with self._request("be read", key):
            return bytes(self._store.get_range(key, start=start, end=stop))

    def put(self, key: str, chunks: Iterator[bytes], nbytes: int) -> None:
        failures: list[Exception] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from chunks
            except Exception as error:
                failures.append(error)
                raise

        data = b"".join(chunks) if nbytes <= _PART_BYTES else watched()
        try:
            with self._request("be written"):
                part_bytes = max(_PART_BYTES, nbytes // 9000)
                self._store_for_uploads.put(key, data, chunk_size=part_bytes, max_concurrency=2)
        except Exception as error:
            raise (failures[0] if failures else error) from None

    def create(self, key: str, data: bytes) -> None:
        """Write an object unless there is one.

        A store is taken to lack conditional writes if it keeps refusing them while it takes plain ones in turn.
        """
        if self._conditional:
            for _ in range(_PROBE_ROUNDS):
                with suppress(MirrorError):
                    return self._write(self._store_without_retries, key, data, "create")
                try:
                    self._write(self._store_without_retries, _PROBE, b"", "overwrite")
                except MirrorError:
                    return self._write(self._store, key, data, "create")
            self._conditional = False
            log.warning("%s has no conditional writes, so two writers at once may damage it.", self._url)
        if key.rpartition("/")[2] not in self.list(key.rpartition("/")[0]):
            self._write(self._store, key, data, "overwrite")

    def _write(self, store: Any, key: str, data: bytes, mode: str) -> None:
        with self._request("be written"), suppress(self._errors.AlreadyExistsError, self._errors.PreconditionError):
            store.put(key, data, mode=mode, use_multipart=False)

    def delete(self, keys: Sequence[str]) -> None:
        with suppress(FileNotFoundError), self._request("be pruned", keys[0]):  # another writer may have been first
            self._store.delete(keys)

    def rename(self, key: str, target: str) -> None:
        with self._request("be written", key):
            self._store.rename(key, target)


def _settings(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**os.environ, **options, **(options.get("config") or {})}


def _for_network(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with the AWS profile, timeouts and retries added."""
    if url.startswith("s3"):
        options = {**options, **aws.options_from_profile(url, options)}
    endpoint = re.compile(r"((aws|azure|azure_storage)_)?endpoint(_url(_s3)?)?", re.IGNORECASE)
    plain = any(endpoint.fullmatch(name) and str(text).startswith("http:") for name, text in _settings(options).items())
    retry_config = {
        "max_retries": 1000,
        "retry_timeout": timedelta(seconds=_RETRY_SECONDS),
        "backoff": {"max_backoff": timedelta(seconds=_RETRY_SECONDS / 3)},
    }
    client_options = {**_CLIENT, "allow_http": plain, **(options.get("client_options") or {})}
    return {"retry_config": retry_config, **options, "client_options": client_options}
