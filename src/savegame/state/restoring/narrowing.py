"""Finds the least that can be skipped in place of some values that cannot be restored, by the saved graph alone.

That is the values themselves, and what would be wrong without them: the rest of an optimizer's slot, and the cursor
of a buffer that has lost its rows. For `carry = (weights, envs, obs)` with more envs, it is `carry.1` and `carry.2`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from savegame.format.graph import SCALARS, Node
from savegame.format.manifest import TRAINING_ITEM
from savegame.format.paths import above, join, top_of
from savegame.saved.source import Source

_DEEPEST = 8  # levels that are searched for an array which still fits


class Narrowing:
    """`source` is open for the items that can be read. Those in `whole` are skipped whole or not at all."""

    def __init__(self, source: Source, whole: Collection[str]) -> None:
        self._source, self._whole = source, {*whole, TRAINING_ITEM}
        self._nodes = {name: source.graph.root(name) for name in source.graph.roots}
        self._children: dict[str, list[str]] = {}
        self._parents: dict[str, str] = {}

    def least(self, paths: Iterable[str], *, are_damaged: bool = False) -> list[str]:
        """Return what to skip for these paths."""
        lost = dict.fromkeys(self._unit(path, are_damaged) for path in paths)
        if are_damaged:
            lost.update(dict.fromkeys(other for path in list(lost) for other in self._columns_beside(path)))
        holders = {higher for path in lost for higher in above(path) if higher in self._children}
        for holder in sorted(holders, key=len, reverse=True):
            children = self.children(holder)
            if self._may_be_buffer(holder) and not self._has_more(holder, lost, _DEEPEST):
                lost.update(dict.fromkeys(child for child in children if self._is_cursor(child)))
            if all(child in lost for child in children) and not self.has_variables(holder):
                lost[holder] = None
        return outermost(lost)

    def children(self, path: str) -> list[str]:
        """Return the paths just below one that this has come to."""
        if path not in self._children:
            entries = self._nodes[path].entries() if path in self._nodes else None
            found = {join(path, key): node for key, node in entries or ()}
            self._children[path] = list(found)
            self._nodes.update(found)
            self._parents.update(dict.fromkeys(found, path))
        return self._children[path]

    def parent(self, path: str) -> str | None:
        return self._parents.get(path) or next(above(path), None)

    def has_variables(self, path: str) -> bool:
        """Return True for a loop's variables or some attributes, which have nothing to do with each other."""
        return path in self._nodes and self._nodes[path].kind == "attrs" and path not in self._whole

    def _unit(self, path: str, is_damaged: bool) -> str:
        """Return the path of the node that a name leads to, or of one above it that cannot be taken apart."""
        at = top_of(path, self._source.items)
        while at is not None and at != path and not self._is_one_piece(at, is_damaged):
            self.children(at)
            below = next((one for one in (path, *above(path)) if self._parents.get(one) == at), None)
            if below is None:  # the name of a stack or of a column, or of what a module has beside its weights
                return path if self._nodes[at].kind == "module" and not is_damaged else at
            at = below
        return at or path

    def _is_one_piece(self, path: str, is_damaged: bool) -> bool:
        if path in self._whole or path not in self._nodes:
            return True
        owner = self._parents.get(self._parents.get(path, ""))
        is_slot = owner is not None and self._nodes[owner].kind == "optimizer"
        return is_slot or (is_damaged and self._nodes[path].kind not in (None, "attrs", "module", "optimizer"))

    def _may_be_buffer(self, path: str) -> bool:
        node = self._nodes[path]
        return node.kind in ("state_dict", "registered", "pytree") or node.type in ("record", "dict")

    def _shape(self, path: str) -> tuple[int, ...] | None:
        node = self._nodes.get(path)
        return self._source.spec(node).shape if node is not None and node.type == "array" else None

    def _columns_beside(self, path: str) -> list[str]:
        """Return the arrays that have a row for each of this one's, in a holder with a cursor."""
        holder, rows = self._parents.get(path), (self._shape(path) or ())[:1]
        if holder is None or not rows or not self._may_be_buffer(holder):
            return []
        children = self.children(holder)
        has_cursor = any(map(self._is_cursor, children))
        return [child for child in children if has_cursor and (self._shape(child) or ())[:1] == rows]

    def _is_cursor(self, path: str) -> bool:
        """Return True for a whole number or a flag. In JAX those are arrays too."""
        node = self._nodes[path]
        kind = self._source.spec(node).dtype if self._shape(path) == () else node.type
        return kind.startswith(("int", "uint", "bool"))

    def _has_more(self, path: str, lost: Collection[str], depth: int) -> bool:
        """Return True if some array or object at or below this path is restored, so that its numbers still count."""
        node: Node = self._nodes[path]
        if path in lost or node.type in (*SCALARS, "keep", "enum") or node.kind in ("generator", "space"):
            return False
        if node.entries() is None or not depth:
            return not self._is_cursor(path)
        return any(self._has_more(child, lost, depth - 1) for child in self.children(path))


def outermost(paths: Iterable[str]) -> list[str]:
    """Leave out each path that lies below another."""
    unique = dict.fromkeys(paths)
    return [path for path in unique if top_of(path, unique) == path]
