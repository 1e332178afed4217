"""Keeps the texts that the script set up out of checkpoints, since any of them may be a secret.

A save puts a *marker* in the place of each, with the text's digest and its *home*, the path at which the start had it:
`<withheld 3f09a1c277e4b05d loop.judge.key>`. A restore looks for a text with that digest among all that this start has.
Failing that it takes the one at that home, so a key that was rotated stays rotated.

*Extras* are what training has done to an object beyond its own state (`state/capturing/extras.py`).
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from savegame.format.graph import Graph, Table
from savegame.format.manifest import Gap
from savegame.state import kinds
from savegame.state.capturing.capture import Capture
from savegame.state.capturing.walked import TableRows
from savegame.state.kinds.base import Accepts, Handler
from savegame.state.start import plain_values
from savegame.state.start.givens import Givens, Since, digest_of

SHORTEST = 6  # characters. A shorter text could be guessed from its digest.

_OPENING = "<withheld "
_MARKER = re.compile(_OPENING + r"([0-9a-f]{16}) ([^>]*)>")
# Their states are their users' values. Those of other handlers are a library's own words, which `load` has to give.
_PASSING_ON = ("state_dict", "attrs", "iterator", "weak")
_HIDING = ("env", "layer", "declared", "function", "cell", "partial")
_LOST = (
    "held a text that this start does not have. Texts of the set-up are not stored, as they may be secrets. If the "
    "script draws it at random, seed that"
)

Home = str | Callable[[], str]


@dataclass
class Resolved:
    """What became of the markers of a checkpoint."""

    replaced: list[str] = field(default_factory=list)  # the homes of the texts that are now the script's
    gaps: list[Gap] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # the paths at which a marker is left


class Texts:
    """The texts of one start."""

    def __init__(self, start: Capture | None = None) -> None:
        self._graph = None if start is None else start.graph
        self._homes: dict[str, Home] = {}  # by text
        self._others: list[tuple[Home, str]] = []  # further homes
        self._given: dict[str, str] = {}  # the home of each that is also withheld from within a longer text
        self._markers: dict[str, str] = {}
        self._unsure: set[str] = set()  # see `add_later`
        self._givens: Givens | None = None
        if start is not None:
            is_shown = _shown_in(start)
            for table in _tables_of_texts(start.graph):
                for row in np.flatnonzero(~is_shown[table.span]).tolist():
                    self.add(_Path(start.graph, table.start + row), table.data[row])

    def add(self, home: Home, value: str | bytes) -> None:
        if (text := _as_text(value)) is not None and len(text) >= SHORTEST:
            if self._homes.setdefault(text, home) is not home:
                self._others.append((home, text))

    def add_givens(self, givens: Givens) -> None:
        self._givens = givens
        given = {f"os.environ.{name}": text for name, text in givens.named.items()}
        given |= {f"sys.argv.{name}": text for name, text in givens.arguments.items()}
        self._given = {text: home for home, text in given.items() if len(text) >= SHORTEST}
        environment = ((f"os.environ.{name}", text) for name, text in os.environ.items())
        for home, value in chain(given.items(), environment, givens.variables.items(), givens.constants.items()):
            if type(value) is str:
                self.add(home, value)

    def carry_on(self, saved: Graph) -> None:
        """Say that training had run before this start. What its checkpoint has in clear, it has made."""
        for table in _tables_of_texts(saved):
            for text in map(_as_text, table.data):
                if text not in self._given:
                    self._homes.pop(text or "", None)

    def add_later(self, capture: Capture) -> None:
        """Add the texts that a later call of a training function begins with. Some are training's: see `settle`."""
        for text, home in Texts(capture)._homes.items():
            if text not in self._homes and _OPENING not in text:
                self._homes[text] = _spelled(home)
                self._unsure.add(text)

    def settle(self, saved: Graph) -> None:
        """Drop those of the later texts that a checkpoint has in clear, since training has made them."""
        for table in _tables_of_texts(saved) if self._unsure else ():
            for text in self._unsure.intersection(map(_as_text, table.data)):
                self._homes.pop(text, None)
        self._unsure.clear()

    def withhold(self, capture: Capture) -> None:
        """Put markers into a capture."""
        is_shown = None
        for table in _tables_of_texts(capture.graph):
            texts = table.data if table.type == "str" else [_as_text(one) or "" for one in table.data]
            whole = "\0".join(texts) if self._given else ""
            inside = sorted((text for text in self._given if text in whole), key=len, reverse=True)
            if not inside and self._homes.keys().isdisjoint(texts):
                continue
            is_shown = _shown_in(capture) if is_shown is None else is_shown
            parts = re.compile("|".join(map(re.escape, inside)) or "(?!)")
            for row in np.flatnonzero(~is_shown[table.span]).tolist():
                text = texts[row]
                marked = self._marker(text) if text in self._homes else parts.sub(self._marker_of_match, text)
                if marked != text:
                    table.data[row] = marked if table.type == "str" else marked.encode()

    def _marker_of_match(self, found: re.Match[str]) -> str:
        return self._marker(found[0])

    def _marker(self, text: str) -> str:
        if text not in self._markers:
            self._markers[text] = f"{_OPENING}{digest_of(text)} {_spelled(self._homes[text])}>"
        return self._markers[text]

    def resolve(self, saved: Graph, since: Since) -> Resolved:
        """Put texts in the place of the markers of a checkpoint."""
        resolver = _Resolver(self, since)
        for table in _tables_of_texts(saved):
            opening: Any = _OPENING if table.type == "str" else _OPENING.encode()
            if opening not in opening[:0].join(table.data):
                continue
            for row, marked in enumerate(table.data):
                if opening in marked and (text := _as_text(marked)) is not None:
                    text = _MARKER.sub(resolver.text_for, text)
                    table.data[row] = text if table.type == "str" else text.encode()
                    resolver.result.unknown += [saved.path(table.start + row)] if _OPENING in text else []
        return resolver.result

    def known(self) -> Iterator[Iterable[str]]:
        """Yield all texts that this start can reach, the likeliest first."""
        yield self._homes
        if self._graph is not None:
            yield (_as_text(one) or "" for table in _tables_of_texts(self._graph) for one in table.data)
        if self._givens is not None:
            files = "\n".join(self._givens.files.values())
            yield chain(self._givens.literals, files.splitlines(), files.split())

    def by_home(self) -> dict[str, str]:
        return {_spelled(home): text for home, text in chain(self._others, ((h, t) for t, h in self._homes.items()))}

    def at_path(self, path: str) -> str | None:
        """Return the text that the items had at this path, though it be short or have another home."""
        for item in self._graph.roots if self._graph else ():
            if self._graph and path.startswith(f"{item}."):
                node = self._graph.root(item).find(path[len(item) + 1 :])
                if node is not None and node.type in ("str", "bytes"):
                    return _as_text(node.data)
        return None

    def is_given(self, text: str) -> bool:
        """Return True if it comes from outside the process, or describes this one, as a path or a time does."""
        if os.sep in text or time.strftime("%Y") in text or plain_values.has_timestamp(text):
            return True
        givens = chain(self._givens.texts.values(), self._givens.files.values()) if self._givens else ()
        return any(text in one for one in chain(givens, os.environ.values())) or any(one in text for one in self._given)


class _Resolver:
    def __init__(self, texts: Texts, since: Since) -> None:
        self.result = Resolved()
        self._texts, self._since, self._unsearched = texts, since, texts.known()
        self._by_digest: dict[str, str] = {}
        self._by_home: dict[str, str] | None = None

    def text_for(self, marker: re.Match[str]) -> str:
        digest, home = marker.groups()
        while digest not in self._by_digest and (more := next(self._unsearched, None)) is not None:
            self._by_digest.update((digest_of(text), text) for text in more)
        if digest not in self._by_digest:
            self._by_digest[digest] = self._instead(home, marker[0])
        return self._by_digest[digest]

    def _instead(self, home: str, marker: str) -> str:
        if self._by_home is None:
            self._by_home = self._texts.by_home()
        text = self._by_home[home] if home in self._by_home else self._texts.at_path(home)
        if text is not None and (self._texts.is_given(text) or (self._since.is_edited and not self._since.is_noisy)):
            self.result.replaced.append(home)
        else:
            self.result.gaps.append(Gap(home, _LOST))
        return marker if text is None else text


@dataclass(slots=True)
class _Path:
    """Stands for the path of a node, which takes a while to spell."""

    graph: Graph
    node: int

    def __call__(self) -> str:
        return self.graph.path(self.node)


def is_withheld(text: str) -> bool:
    return _OPENING in text


def are_same(one: str | bytes, other: str | bytes) -> bool:
    """Compare two saved texts. One that is also a key is stored in clear, and a marker's home may differ."""
    texts = [_as_text(one), _as_text(other)]
    if not any(text and _OPENING in text for text in texts):
        return False
    return (
        len({_MARKER.sub(r"\1", text) if text and _OPENING in text else digest_of(text or "") for text in texts}) == 1
    )


def _spelled(home: Home) -> str:
    return (home if isinstance(home, str) else home()).replace(">", "_")


def _as_text(value: str | bytes) -> str | None:
    """Return None for bytes that are data."""
    if isinstance(value, str):
        return value
    return text if value.isascii() and (text := value.decode()).isprintable() else None


def _tables_of_texts(graph: Graph) -> Iterator[Table]:
    return (table for table in graph.tables if table.type in ("str", "bytes") and table.size)


def _shown_in(capture: Capture) -> np.ndarray:
    """Return for each node whether it is stored as it is: what the user has listed, a library's words, and keys."""
    graph, seeds = capture.graph, [np.array(list(capture.graph.roots.values()), np.int64)]
    hides = np.zeros(graph.size, bool)
    for rows in capture.walked.rows:
        table = rows.table
        hides[table.span] = _hides(rows)
        is_librarys = table.head.get("class", "").startswith(("torch.", "savegame."))
        is_own = table.type == "object" and (is_librarys or table.head["kind"] not in _PASSING_ON)
        if is_own or table.type == "enum" or table.type == "value":
            seeds.append(np.arange(table.start, table.span.stop))
        elif table.type == "dict":
            seeds.append(_keys_of(graph, table))
    for node, met in capture.contexts.objects.items():  # one table may hold a user's `attrs` and an adapter's
        hides[node] = met.handler.name in _HIDING or (met.handler.name == "attrs" and _takes_all(met.handler))
    nodes, is_shown = np.concatenate(seeds), np.zeros(graph.size, bool)
    is_shown[nodes] = True
    graph.spread(nodes[~hides[nodes]], is_shown, hides)
    return is_shown


def _hides(rows: TableRows) -> bool:
    return rows.table.type == "extras" or rows.kind is kinds.PLAIN_OBJECT


def _takes_all(handler: Handler) -> bool:
    return handler.accepts is Accepts.GAPS


def _keys_of(graph: Graph, table: Table) -> np.ndarray:
    """Return the nodes of a table's keys that are texts or tuples, of which paths are made."""
    firsts = graph.first[table.start : table.span.stop + 1]
    if table.head.get("named"):
        keys = graph.cells[firsts[:-1]]
    else:
        places = np.arange(firsts[0], firsts[-1])
        keys = graph.cells[places[(places - np.repeat(firsts[:-1], np.diff(firsts))) % 2 == 0]]
    found: np.ndarray = keys[graph.mask(("str", "bytes", "tuple"))[keys]].astype(np.int64)
    return found
