"""Keeps a store usable in a forked child.

obstore's threads do not survive a fork, and a request in the child then waits for them for ever. So such a child
sends its requests to helper processes, which are started afresh and end with it.

obstore has no call that restarts its threads. Refusing a forked child would break an evaluator that is started with
`multiprocessing` and reads the mirror.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from savegame.errors import MirrorError
from savegame.store.bucket.client import Client

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from savegame.store.bucket import forking; forking.serve()"


def _may_have_missed_a_fork() -> bool:
    """Return True in a child of multiprocessing.

    This module is imported on first use, which may be in the child of a program that uses obstore itself.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


_needs_helpers = "obstore" in sys.modules and _may_have_missed_a_fork()
_idle: list[_Helper] = []


def _after_fork() -> None:
    global _needs_helpers
    _needs_helpers = "obstore" in sys.modules
    _idle.clear()  # those are the parent's


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Connection:
    """The way to a `Client`: in this process if it can, and in a helper process after a fork."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url = url
        self._options = options
        self._environment = dict(os.environ)
        self._client = None if _needs_helpers else Client(url, options)
        if self._client is None:
            self.call("__repr__")  # a wrong option is an error now

    def call(self, method: str, *arguments: Any) -> Any:
        if not _needs_helpers:
            return getattr(self._client, method)(*arguments)
        try:
            store = pickle.dumps((self._url, self._options, self._environment))
        except (pickle.PicklingError, AttributeError, TypeError):
            raise MirrorError(
                f"{self._url} cannot be used in a forked process with options that cannot be pickled. Start the "
                'process with multiprocessing.get_context("spawn").'
            ) from None
        try:
            helper = _idle.pop()
        except IndexError:
            helper = _Helper()
        try:
            failed, answer = helper.ask(store, method, arguments)
        except BaseException:
            helper.kill()  # it is in the middle of a request
            raise
        _idle.append(helper)
        if failed:
            raise answer
        return answer


class _Helper:
    """A helper process, which serves one request at a time."""

    def __init__(self) -> None:
        command = [sys.executable, "-c", _SERVE, *map(str, sys.path)]
        environment = {name: text for name, text in os.environ.items() if name != "SAVEGAME_CHECK"}
        self._process: Any = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, store: bytes, method: str, arguments: tuple[Any, ...]) -> tuple[bool, Any]:
        """Send a request, and return `(failed, answer)`. The answer of a failed one is its exception."""
        try:
            if method == "put":
                key, chunks, nbytes = arguments
                _send(self._process.stdin, (store, method, (key, nbytes)))
                for chunk in chunks:
                    _send(self._process.stdin, chunk)
                _send(self._process.stdin, None)
            else:
                _send(self._process.stdin, (store, method, arguments))
            answer: tuple[bool, Any] = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise MirrorError(
                "The helper process that reaches the store for this forked one has ended. The next request starts "
                'another; a process started with multiprocessing.get_context("spawn") needs none.'
            ) from None
        return answer

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve() -> None:
    """Answer requests from standard input until the parent ends. This is a helper's main function.

    It ignores signals: a scheduler signals every process of a job, and the last upload comes after that.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a credential provider may print
    clients: dict[bytes, Client] = {}
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            store, method, arguments = pickle.load(requests)
            chunks: Iterator[bytes] = iter(lambda: pickle.load(requests), None) if method == "put" else iter(())
            if method == "put":
                arguments = (arguments[0], chunks, arguments[1])
            try:
                if store not in clients:
                    url, options, environment = pickle.loads(store)
                    os.environ.clear()
                    os.environ.update(environment)
                    clients[store] = Client(url, options)
                answer = (False, getattr(clients[store], method)(*arguments))
            except Exception as error:
                answer = (True, error)
            for _ in chunks:  # what a failed upload left unread
                pass
            _send(answers, answer)
