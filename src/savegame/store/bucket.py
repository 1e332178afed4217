"""An object store, through obstore: the few requests that a mirror needs, with errors that hold no credentials."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from savegame.errors import MirrorError, missing_extra

_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "adl", "abfs", "abfss", "file")
_SECRET_NAME = re.compile(r"key|secret|token|password|sas|credential", re.IGNORECASE)
_ENDPOINT = re.compile(r"((aws|azure|azure_storage)_)?endpoint(_url(_s3)?)?", re.IGNORECASE)
_CLIENT = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "10m"}
_RETRY = {"max_retries": 3, "retry_timeout": timedelta(seconds=20)}
_PART_BYTES = 16 << 20  # of a multipart upload, which may have 10,000 parts


def is_url(value: Any) -> bool:
    return isinstance(value, str) and re.match(r"[A-Za-z][A-Za-z0-9]+://", value) is not None


class Bucket:
    """A prefix in a store. A missing object is FileNotFoundError, and any other failure is MirrorError."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self.url = _checked(url)
        options = dict(options or {})
        settings = {**os.environ, **options, **(options.get("config") or {})}
        self._secrets = [text for name, text in settings.items() if _SECRET_NAME.search(name) and type(text) is str]
        try:
            from obstore import exceptions, store
        except ImportError:
            raise missing_extra(self.url, "mirror", "obstore") from None
        self._errors = exceptions
        if not self.url.startswith("file:"):
            plain = any(_ENDPOINT.fullmatch(name) and str(text).startswith("http:") for name, text in settings.items())
            options["client_options"] = {**_CLIENT, "allow_http": plain, **options.get("client_options", {})}
            options.setdefault("retry_config", _RETRY)
        with self._request("be opened"):
            self._store: Any = store.from_url(self.url, **options)

    @contextmanager
    def _request(self, action: str, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except (OSError, self._errors.BaseError) as error:
            if key is not None and isinstance(error, FileNotFoundError | self._errors.NotFoundError):
                raise FileNotFoundError(key) from None
            # Not chained: the original may quote a signed request.
            raise MirrorError(f"{self.url} cannot {action}: {self._summary(error)}") from None

    def _summary(self, error: Exception) -> str:
        text = str(error).partition("\n\nDebug source")[0]
        code = re.search(r"<Code>(\w+)</Code>", text)
        text = re.sub(r"\?\S+", "", text.partition("<")[0])
        text = re.sub(r"//[^/\s]*@", "//", text)
        for secret in self._secrets:
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return " ".join([*text.split(), *(code.groups() if code else ())])

    def list(self, folder: str) -> dict[str, tuple[int, Any]]:
        """The size of each object in a folder, and something that changes when it is replaced, by name."""
        with self._request("be listed"):
            found = self._store.list(folder, chunk_size=1000).collect()
        return {one["path"][len(folder) + 1 :]: (one["size"], (one["e_tag"], one["last_modified"])) for one in found}

    def get(self, key: str, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        with self._request("be read", key):
            return bytes(self._store.get_range(key, start=start, end=stop))

    def put(self, key: str, chunks: Iterable[bytes], nbytes: int) -> None:
        """The object appears whole, and not at all if `chunks` raises."""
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
                self._store.put(key, data, chunk_size=max(_PART_BYTES, nbytes // 9000), max_concurrency=2)
        except Exception as error:
            raise (failures[0] if failures else error) from None

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            with self._request("be pruned"):
                self._store.delete(keys)

    def rename(self, key: str, target: str) -> None:
        with self._request("be written", key):
            self._store.rename(key, target)


def _checked(url: Any) -> str:
    if not is_url(url) or urlsplit(url).scheme not in _SCHEMES:
        raise ValueError('A store is named by a URL such as "s3://bucket/prefix"; gs://, az:// and file:// work too.')
    parts = urlsplit(url)
    if parts.query or parts.fragment or ":" in url.partition("://")[2].rpartition("@")[0]:
        raise ValueError("The URL must hold no credentials or query. Give them as options, or in the environment.")
    return str(url.rstrip("/"))
