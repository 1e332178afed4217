"""Lines the entries of a saved container up with those of a live one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from savegame.format import nodes
from savegame.format.nodes import Node
from savegame.state import handlers, items, unpacking
from savegame.state.context import Action, At
from savegame.state.handlers.base import MISSING, Place, Stray
from savegame.state.planner import NEW, Planner

Entries = Callable[[], dict[Any, Any]]


def _holds_live_object(planner: Planner, value: Any, at: At, depth: int = 0) -> bool:
    """Whether dropping it would drop something that training did not."""
    value = items.unwrap(value)
    if not at.own or planner.context.twins.is_accounted_for(value):
        return False
    if handlers.is_live_object(value, in_env=at.in_env) or type(value).__name__ in ("Parameter", "DTensor"):
        return True
    if not isinstance(value, dict | list | tuple) or depth > 8:
        return False
    return any(
        _holds_live_object(planner, one, at, depth + 1)
        for one in (value.values() if isinstance(value, dict) else value)
    )


def children(
    planner: Planner,
    saved: Iterable[tuple[Any, Node]],
    live: Mapping[Any, Any],
    path: str,
    at: At,
    *,
    only_saved: Callable[[Any], Stray] = lambda key: Stray.FOLLOW,
    only_live: Callable[[Any, Any], Stray] | None = None,
) -> Entries:
    """Line up by key. By default plain values may come and go, and live objects may not."""
    context, actions, kept = planner.context, {}, {}
    for key, node in saved:
        inner = nodes.join(path, key)
        stray = Stray.FOLLOW if key in live else Stray.LEAVE if inner in context.held.dropped else only_saved(key)
        if stray is Stray.REFUSE and not context.skips(inner):
            context.problem(inner, "saved, but not live")
        elif stray is not Stray.LEAVE:
            is_state = at.place is Place.WEIGHTS and nodes.tag_of(node) != "array"  # a module's own, and no weight
            actions[key] = planner.plan(
                node, live.get(key, MISSING), inner, at._replace(place=Place.COPY) if is_state else at
            )
    for key in (key for key in live if key not in actions):
        value, inner = live[key], nodes.join(path, key)
        stray = only_live(key, value) if only_live else Stray.FOLLOW
        if stray is Stray.LEAVE or inner in context.held.kept or context.keeps(inner):
            kept[key] = value
        elif stray is Stray.REFUSE:
            context.unsaved(inner)
        elif type(value) not in (int, float, str):
            # By then it is known whether training moved it.
            context.last_checks.appendleft(_dropping(planner, value, inner, at))
    return lambda: {**{key: value for key, action in actions.items() if (value := action()) is not MISSING}, **kept}


def _dropping(planner: Planner, value: Any, path: str, at: At) -> Callable[[], None]:
    return lambda: planner.context.unsaved(path) if _holds_live_object(planner, value, at) else None


def refuse(key: Any, value: Any = None) -> Stray:
    return Stray.REFUSE


def entries(planner: Planner, node: Node, live: Mapping[Any, Any], path: str, at: At, **strays: Any) -> Entries:
    """The entries of a dict node, in whichever way they are stored."""
    if type(node["k"]) is not list or type(node["v"]) is not list:
        return _table(planner, node, live, path, at)
    keys, pairs, by_place = [], [], list(live.items())
    known = dict(live)
    for index, (key, child) in enumerate(zip(node["k"], node["v"], strict=True)):
        action = (
            planner.plan(key, MISSING, f"{path}.keys.{index}", NEW._replace(in_env=at.in_env))
            if type(key) in (dict, list)
            else None
        )
        if action is None or _is_immediate(key):
            pairs.append((key if action is None else action(), child))
            continue
        # An object has no name to be found by, so the live entry at its position stands in.
        label = f"#{index}"
        if index < len(by_place):
            known[label] = known.pop(by_place[index][0], MISSING)
        keys.append((label, action))
        pairs.append((label, child))
    found = children(planner, pairs, known, path, at, **strays)
    if not keys:
        return found

    def with_keys() -> dict[Any, Any]:
        made = {label: action() for label, action in keys}
        return {made.get(key, key) if type(key) is str else key: value for key, value in found().items()}

    return with_keys


def _is_immediate(node: Node) -> bool:
    return not any(
        "id" in one or one["t"] in ("array", "ref", "keep") or one.get("of") == "refs" for one in nodes.walk(node)
    )


def _table(planner: Planner, node: Node, live: Mapping[Any, Any], path: str, at: At) -> Entries:
    context, lives, kept = planner.context, unpacking.NOTHING, {}
    if live and not any("id" in one or one["t"] in ("ref", "keep") for one in nodes.walk(node["k"])):
        found = planner.now(node["k"])
        keys: Action = lambda: found  # noqa: E731
        lives = unpacking.Lives([live.get(key, MISSING) for key in found], lambda row: f"{path}.{found[row]}", True)
        if context.skip or context.allow_new:
            kept = {key: live[key] for key in live.keys() - found if context.keeps(nodes.join(path, key))}
    else:
        keys = elements(planner, node["k"], [], f"{path}.keys", NEW._replace(in_env=at.in_env))
    if type(node["v"]) is list:
        rows = elements(planner, node["v"], [], path, at)
    else:
        rows = unpacking.plan(planner, node["v"], lives, at)
    return lambda: dict(zip(keys(), rows(), strict=True)) | kept if kept else dict(zip(keys(), rows(), strict=True))


def elements(planner: Planner, node: Node, live: list[Any], path: str, at: At, *, in_step: bool = True) -> Action:
    """The elements of a sequence. Unless `in_step`, the live ones are not likely to be theirs."""
    if type(node) is list:
        strays: dict[str, Any] = {"only_saved": refuse, "only_live": refuse} if at.place is Place.FIXED else {}
        found = children(planner, enumerate(node), dict(enumerate(live)), path, at, **strays)
        return lambda: list(found().values())
    if live and _holds_live_object(planner, live[0], at) and type(live[0]).__name__ != "Parameter":
        return planner.context.problem(path, "saved plain values, live objects")
    if at.place is Place.FIXED and len(live) != node["n"]:
        return planner.context.problem(path, "saved with another length")
    lives = unpacking.Lives(live[: node["n"]], lambda row: f"{path}.{row}", in_step and len(live) == node["n"])
    return unpacking.plan(planner, node, lives, at)
