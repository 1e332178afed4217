"""What follows for a node of a walk from the objects above it. It is worked out only for the nodes that ask.

*Extras* are what training has done to an object beyond its own state (`extras.py`).
"""

from __future__ import annotations

from typing import NamedTuple

from savegame.state import kinds
from savegame.state.capturing.walked import Met, Walked
from savegame.state.kinds import envs, jax
from savegame.state.kinds.base import Accepts, Handler
from savegame.state.objects import pytrees


class Context(NamedTuple):
    accepts: Accepts = Accepts.DATA
    role: str | None = None  # `Group.health` of the JAX arrays here
    complete: bool = False  # see `Handler.complete`
    env: int | None = None  # the node of the outermost env
    in_cache: bool = False  # below an object among the attributes of a module
    extras: int | None = None  # the node of the extras that it lies in


class Contexts:
    """With `for_load`, a plain object accepts no gap, since `load` has no live value to leave in its place."""

    def __init__(self, walked: Walked, *, for_load: bool, in_env: bool) -> None:
        self.walked = walked
        self.objects: dict[int, Met] = {walked.node(met.cell): met for met in walked.notes.objects}
        self._for_load, self._in_env = for_load, in_env
        self._below: dict[int | None, Context] = {None: Context(Accepts.GAPS if in_env else Accepts.DATA)}

    def of(self, node: int) -> Context:
        chain, holder = [], self.walked.graph.parent(node)
        while holder not in self._below:
            assert holder is not None
            chain.append(holder)
            holder = self.walked.graph.parent(holder)
        context = self._below[holder]
        for holder in reversed(chain):
            context = self._below[holder] = self._inside(holder, context)
        return context

    def _inside(self, node: int, outer: Context) -> Context:
        rows = self.walked.rows_of(node)
        if rows.table.type == "extras":
            return Context(Accepts.GAPS, extras=node)
        kind = self.objects[node].handler if node in self.objects else rows.kind
        in_env = self._in_env or outer.env is not None
        if kind is kinds.PLAIN_OBJECT and self._for_load and outer.accepts is not Accepts.GAPS:
            return outer
        inner = outer._replace(accepts=max(outer.accepts, kind.accepts), role=outer.role or kind.role)
        if kind.form == "record" and outer.extras is not None:
            inner = inner._replace(in_cache=True)
        if not isinstance(kind, Handler):
            return inner
        if kind.strict and not in_env and outer.extras is None:
            return inner._replace(accepts=Accepts.DATA)
        if isinstance(kind, jax.VariableHandler):
            return inner._replace(role=pytrees.role_of(type(self.objects[node].value)))
        is_outermost = kind is envs.ENV and outer.env is None
        return inner._replace(env=node if is_outermost else outer.env, complete=outer.complete or kind.complete)
