"""Refuses a graph that is well-formed in its parts, and yet could not be built."""

from __future__ import annotations

import math

import numpy as np

from savegame.format import limits
from savegame.format.graph import PARENTS, Graph, Table

_WIDTHS = {"object": 1, "enum": 1, "pointer": 1, "extras": 2}


def check_widths(graph: Graph, table: Table) -> None:
    """Raise ValueError unless each node has as many children as its type says."""
    if table.type not in PARENTS:
        return
    head, first = table.head, graph.first[table.start : table.start + table.size + 1]
    counts = np.diff(first) - ("attrs" in head)
    fits = counts >= 0
    if table.type in _WIDTHS:
        fits = counts == _WIDTHS[table.type]
    elif table.type == "objects":
        fits = counts == math.prod(head["shape"])
    elif "keys" in head and table.type != "dict":
        fits = counts == len(head["keys"])
    elif table.type == "dict" and not head.get("named"):
        fits &= counts % 2 == 0
    elif table.type == "dict" and counts.min() > 0:
        names = graph.cells[first[:-1]]
        fits = graph.first[names + 1] - graph.first[names] == counts - 1
    elif table.type == "dict":
        fits = counts > 0
    if not fits.all():
        raise ValueError(f"a {table.type} has the wrong number of children")


def check_keys(graph: Graph) -> None:
    """Raise ValueError unless the keys of dicts and the members of sets can be hashed.

    Python hashes a tuple by recursion that nothing limits, and anew in each place that holds it. So a long chain of
    tuples would overflow the stack, and sixty that each hold the next one twice would never be done.
    """
    is_tuple = graph.mask(("tuple",))
    is_hashed_whole = is_tuple.copy()
    for table in graph.tables:
        if table.type == "value" or table.head.get("kind") == "namedtuple":
            is_hashed_whole[table.span] = True
    holders = (table for table in graph.tables if table.type in ("dict", "set", "frozenset"))
    keys = np.concatenate([graph.cells[:0], *(_keys_in(graph, table, is_tuple) for table in holders)])
    if not len(keys) or _longest_flat(graph, is_hashed_whole) * len(keys) <= limits.VALUES:
        return
    nodes, times = np.unique(keys[is_hashed_whole[keys]], return_counts=True)
    visits = 0.0
    for _ in range(min(limits.KEY_DEPTH, int(is_hashed_whole.sum())) + 1):
        if not len(nodes):
            return
        places, counts = graph.places_of(nodes)
        if (visits := visits + float((times.astype(float) * counts).sum())) > limits.VALUES:
            raise ValueError(f"its keys unfold to more than {limits.VALUES:,} values")
        children = graph.cells[places]
        goes_on = is_hashed_whole[children]
        nodes, which = np.unique(children[goes_on], return_inverse=True)
        times = np.bincount(which, np.repeat(times, counts)[goes_on])
    raise ValueError(f"a key holds itself, or nests deeper than {limits.KEY_DEPTH:,} levels")


def _longest_flat(graph: Graph, is_hashed_whole: np.ndarray) -> float:
    """Return the length of the longest of these nodes, or infinity if one of them holds another."""
    longest = 0
    for table in (table for table in graph.tables if is_hashed_whole[table.start]):
        first = graph.first[table.start : table.span.stop + 1]
        if is_hashed_whole[graph.cells[first[0] : first[-1]]].any():
            return math.inf
        longest = max(longest, int(np.diff(first).max()))
    return longest


def _keys_in(graph: Graph, table: Table, is_tuple: np.ndarray) -> np.ndarray:
    """Return the nodes that are hashed to fill a table of dicts or sets. A tuple of names stands for those in it."""
    first = graph.first[table.start : table.start + table.size + 1]
    if table.type == "dict" and table.head.get("named"):
        names: np.ndarray = graph.cells[first[:-1]]
        if not is_tuple[names].all():
            raise ValueError("the names of a dict are no tuple")
        return names
    cells = graph.cells[first[0] : first[-1]]
    if "attrs" in table.head:
        cells = np.delete(cells, first[1:] - 1 - first[0])
    return cells[::2] if table.type == "dict" else cells
