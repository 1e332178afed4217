"""Messages between rank 0 and the others, through torch's or JAX's key-value store and never through a collective.

Each rank has an inbox of numbered keys. A thread polls it, so a rank answers whatever its training thread is doing.
"""

from __future__ import annotations

import json
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any

import zstandard

from savegame.errors import SavegameError
from savegame.format import manifest
from savegame.loop.peers import name_ranks
from savegame.policy.quantities import format_duration

log = logging.getLogger("savegame")

SLOWEST_POLL_SECONDS = 0.05
_FASTEST_POLL_SECONDS = 0.001
_WARN_SECONDS = 30.0  # the first longer silence of a rank that is waited for is mentioned
_PING_SECONDS = 10.0
_FAREWELL_SECONDS = 3.0
_CHUNK_BYTES = 4 << 20  # TCPStore refuses values over 8 MiB
_ABSENT = "absent"
_ADVICE = (
    "With a process group or jax.distributed up, every rank must make the Checkpointer and make the same calls to it. "
    "For one that belongs to a single rank, pass distributed=False. If ranks are only slow, raise rank_timeout."
)


class RankLostError(SavegameError):
    """Another rank has left, or has not answered in time."""


class Channel:
    def __init__(self, store: Any, rank: int, count: int, timeout: float) -> None:
        """Wait until this rank and rank 0 have found each other. Rank 0 waits for all."""
        self.rank, self.count, self.timeout = rank, count, timeout
        self.others = range(1, count) if rank == 0 else range(1)  # whom this rank talks to
        self.session = uuid.uuid4().hex[:12]  # rank 0's replaces it
        self.changed = threading.Condition()  # guards all below; handlers and `tick` run with it held
        self.gone: dict[int, Any] = {}  # ranks that have closed, with their last words
        self.handlers: dict[str, Callable[[int, Any], None]] = {}  # for tags that no thread waits for
        self.tick: Callable[[], None] = lambda: None  # runs after every poll
        self._host = store  # if the server is in this process, this keeps it up past destroy_process_group()
        # A connection of our own, which torch cannot hold up by waiting for a key.
        self._store = store.clone() if hasattr(store, "clone") else store
        self._mail: dict[str, dict[int, Any]] = {}
        self._expired: set[str] = set()
        self._own: deque[tuple[str, Any]] = deque()
        self._last_sent: dict[int, str] = {}
        self._read = 0
        self._pinged: dict[int, float] = {}
        self._working: set[int] = set()
        self._pinged_at = 0.0
        self._warned = False
        self._active_at = monotonic()
        self._wake = threading.Event()
        self._stopping = False
        self._broken: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="savegame-ranks", daemon=True)
        try:
            self._greet() if rank else self._welcome()
        except RuntimeError as error:
            raise RankLostError(f"The ranks' store cannot be reached: {error}") from error
        self._thread.start()

    def _peek(self, key: str) -> bytes | None:
        """Return a key's value, or None if it has none.

        `get` would block until the key exists. The call used here changes nothing, since no value is ever `_ABSENT`.
        """
        value: bytes = self._store.compare_set(f"savegame/{key}", _ABSENT, _ABSENT)
        return None if value == _ABSENT.encode() else value

    def _put(self, key: str, value: bytes) -> None:
        self._store.set(f"savegame/{key}", value)

    # A store can outlive a restart of the ranks, so an answer counts only if it repeats a number drawn just now.

    def _greet(self) -> None:
        self._put(f"hello/{self.rank}", self.session.encode())
        for _ in self._patiently(lambda: [0], "to make its Checkpointer", self._pause):
            if session := self._peek(f"welcome/{self.session}"):
                self.session = session.decode()
                return self._put(f"{self.session}/joined/{self.rank}", b"1")

    def _welcome(self) -> None:
        missing = dict.fromkeys(self.others, b"")
        try:
            for _ in self._patiently(lambda: missing, "to make its Checkpointer", self._pause):
                for rank, answered in list(missing.items()):
                    if answered and self._peek(f"{self.session}/joined/{rank}"):
                        del missing[rank]
                    elif (hello := self._peek(f"hello/{rank}")) and hello != answered:
                        self._put(f"welcome/{hello.decode()}", self.session.encode())
                        missing[rank] = hello
        except RankLostError:
            for rank in set(self.others) - missing.keys():
                self.send(rank, "bye", None)
            raise

    def _interval(self) -> float:
        return min(max((monotonic() - self._active_at) / 8, _FASTEST_POLL_SECONDS), SLOWEST_POLL_SECONDS)

    def _pause(self) -> None:
        sleep(self._interval())

    def hurry(self) -> None:
        """Poll at once, and often for a while."""
        self._active_at = monotonic()
        self._wake.set()

    def send(self, to: int, tag: str, value: Any) -> None:
        """Send a message to a rank.

        Messages from one thread arrive in order. A failure shows when an answer is awaited.
        """
        if to == self.rank:
            self._own.append((tag, value))
        elif to not in self.gone and not self._broken:
            data = zstandard.compress(manifest.to_json([self.rank, tag, value]), 1)
            chunks = [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]
            try:
                key = f"{self.session}/{to}/{self._store.add(f'savegame/{self.session}/{to}', 1)}"
                for number, chunk in enumerate(chunks[1:], 1):
                    self._put(f"{key}/{number}", chunk)
                self._put(key, b"%d:%s" % (len(chunks), chunks[0]))
                self._last_sent[to] = key
            except RuntimeError as error:
                self._broken = error
        self.hurry()

    def send_all(self, tag: str, value: Any) -> None:
        for rank in self.others:
            self.send(rank, tag, value)

    def _fetch(self) -> tuple[int, str, Any] | None:
        if self._own:
            return self.rank, *self._own.popleft()
        key = f"{self.session}/{self.rank}/{self._read + 1}"
        # Once rank 0 has left, the store may be gone with it.
        if 0 in self.gone or (head := self._peek(key)) is None:
            return None
        self._read += 1
        count, _, data = head.partition(b":")
        rest = [f"{key}/{number}" for number in range(1, int(count))]
        data = b"".join([data, *(self._peek(one) or b"" for one in rest)])
        for one in (*rest, key):
            self._store.delete_key(f"savegame/{one}")
        sender, tag, value = json.loads(zstandard.decompress(data))
        return sender, tag, value

    def _serve(self) -> None:
        try:
            while not self._stopping:
                self._wake.clear()
                while message := self._fetch():
                    self._deliver(*message)
                with self.changed:
                    self.tick()
                if not self._working:
                    self._pinged_at = monotonic()
                elif monotonic() - self._pinged_at > min(self.timeout / 4, _PING_SECONDS):
                    self._pinged_at = monotonic()
                    self.send_all("ping", None)
                self._wake.wait(self._interval())
        except Exception as error:
            with self.changed:
                self._broken = error
                self.changed.notify_all()

    def _deliver(self, sender: int, tag: str, value: Any) -> None:
        self._active_at = monotonic()
        with self.changed:
            if tag == "ping":
                self._pinged[sender] = monotonic()
            elif tag == "bye":
                self.gone[sender] = value
            elif tag in self.handlers:
                self.handlers[tag](sender, value)
            elif tag not in self._expired:
                self._mail.setdefault(tag, {})[sender] = value
            self.changed.notify_all()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keep ranks that wait for this one from timing out while the block lasts, unless this process dies."""
        self._working.add(threading.get_ident())
        try:
            yield
        finally:
            self._working.discard(threading.get_ident())

    def _patiently(
        self, missing: Callable[[], Collection[int]], action: str, pause: Callable[[], Any], *, pings: bool = True
    ) -> Iterator[None]:
        """Yield between pauses for as long as ranks are `missing`."""
        # The others outwait rank 0, which knows who is missing and will tell them.
        limit = self.timeout * (2 if self.rank and self._thread.ident else 1)
        start, warn_after = monotonic(), _WARN_SECONDS if pings else max(_WARN_SECONDS, limit / 4)
        while ranks := missing():
            if left := self.gone.keys() & set(ranks):
                raise RankLostError(
                    f"Rank {self.rank} was waiting for {name_ranks(left)} {action}, but that has closed its "
                    "Checkpointer. Its own output should say why."
                )
            if self._broken:
                raise RankLostError(
                    f"Rank {self.rank} has lost its connection to the others: {self._broken}"
                ) from self._broken
            now = monotonic()
            quiet = {rank: now - max(start, self._pinged.get(rank, 0) if pings else 0) for rank in ranks}
            if late := [rank for rank in ranks if quiet[rank] > limit]:
                raise RankLostError(
                    f"Rank {self.rank} timed out after waiting {format_duration(limit)} for {name_ranks(late)} "
                    f"{action}. {_ADVICE}"
                )
            if not self._warned and max(quiet.values()) > warn_after:
                self._warned = True
                log.warning("Rank %d is still waiting for %s %s. %s", self.rank, name_ranks(ranks), action, _ADVICE)
            yield
            if missing():
                pause()

    def wait(self, missing: Callable[[], Collection[int]], action: str, *, pings: bool = True) -> None:
        """Wait until no rank is `missing`, which is called with the lock held."""
        self.hurry()
        with self.changed:
            for _ in self._patiently(missing, action, lambda: self.changed.wait(0.1), pings=pings):
                pass

    def receive(self, tag: str, senders: Collection[int], action: str, *, pings: bool = True) -> list[Any]:
        """Return one message from each sender, in their order. Without `pings`, their being alive is not enough."""
        try:
            self.wait(lambda: set(senders) - self._mail.get(tag, {}).keys(), action, pings=pings)
        except RankLostError:
            with self.changed:
                self._expired.add(tag)
                self._mail.pop(tag, None)
            raise
        with self.changed:
            mail = self._mail.pop(tag)
        return [mail[sender] for sender in senders]

    def close(self, last_words: Any) -> None:
        if self.rank == 0:
            self.send_all("bye", last_words)
            # The store may end with this process, so let the others read what they were sent.
            deadline = monotonic() + _FAREWELL_SECONDS
            with suppress(RuntimeError):
                for rank, key in list(self._last_sent.items()):
                    while rank not in self.gone and not self._broken and monotonic() < deadline and self._peek(key):
                        self._pause()
        self._stopping = True
        self._wake.set()
        self._thread.join(_FAREWELL_SECONDS)
        if self.rank:
            self.send(0, "bye", last_words)
        self._host = self._store = None
