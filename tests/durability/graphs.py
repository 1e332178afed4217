"""The graphs of format 3, written and edited by hand."""

from itertools import islice

import numpy as np

from savegame.format.graph import PARENTS


def parents(kind, /, *rows, **head):
    """A table of containers. Each row lists the numbers of its children."""
    return {"t": kind, "n": len(rows), **head, "rows": rows}


def leaves(kind, values, **head):
    return {"t": kind, "n": len(values), **head, "v": values}


def stored_graph(*tables):
    """An item's `graph`. Its nodes are numbered in the order of the tables, and the root is node 0."""
    rows = [row for table in tables for row in table.get("rows", ())]
    tables = [{name: value for name, value in table.items() if name != "rows"} for table in tables]
    stored = {"tables": tables, "counts": list(map(len, rows))}
    set_cells(stored, [0, *(cell for row in rows for cell in row)])
    return stored


def cells_of(stored):
    cells = np.empty(len(stored["codes"]), np.int64)
    cells[np.argsort(stored["codes"], kind="stable")] = np.cumsum(stored["steps"]) - 1
    return cells.tolist()


def set_cells(stored, cells):
    """Codes only order the steps, so they may all be the same."""
    stored.update(codes=[0] * len(cells), steps=np.diff(cells, prepend=-1).tolist())


def named_entries(stored):
    """Yield the key, and the table and row of the value, for each entry of the dicts whose keys are texts."""
    nodes = [(table, row) for table in stored["tables"] for row in range(table["n"])]
    cells, counts = iter(cells_of(stored)[1:]), iter(stored["counts"])
    children = [list(islice(cells, next(counts))) if table["t"] in PARENTS else [] for table, _ in nodes]
    for (table, _), held in zip(nodes, children, strict=True):
        for key, value in zip(children[held[0]], held[1:], strict=True) if table.get("named") else ():
            texts, row = nodes[key]
            yield texts["v"][row], *nodes[value]
