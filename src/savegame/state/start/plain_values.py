"""Finds the plain values in an item that a script could have set: numbers, names, and small collections of them.

A *spot* is a place in an item.
"""

from __future__ import annotations

import dis
import inspect
import re
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from savegame.format.graph import NOT_PLAIN, SCALARS, Node
from savegame.format.paths import join
from savegame.saved.source import PART, Source
from savegame.state.objects import records, values
from savegame.state.objects.lineage import bases, imported, member, package, per_class
from savegame.state.objects.naming import is_secret, last_name
from savegame.state.start.givens import digest_of

_WIDEST = 100  # a container of more entries holds data
_LONGEST_ARRAY = 16
_MOST_BITS = 1024  # Python refuses to print a much larger integer
_DEEPEST = 32
_MOST_NESTED = 4  # objects of one class within each other. More are a search tree or a chain, and no config.
# A module's settings stay the script's anyway.
_OPAQUE_KINDS = (
    *("module", "space", "transitions", "iterator", "loader position"),
    *("journal", "ALEInterface", "MjData", "ProcgenEnv", "warp.array"),
)
_SETS = ("set", "frozenset")
_LOADERS = ("load_state_dict", "__setstate__")
_GROUP = re.compile(r"\.param_groups\.\d+\.[^.]+$")
_INJECTED = re.compile(r"\.hyperparams\.[^.]+$")  # by optax
_TIMER_NAME = re.compile(r"(.*_)?(time|t0|timestamp)|t_start")
_PROCESS_NAME = re.compile(r"(.*_)?pid")
_EPOCH = re.compile(r"(?<!\d)(?<!\d\.)(\d{10})(?:\d{3}){0,3}(?!\d)")
_MANY_DIGITS = re.compile(r"[1-9]\d*\.\d{5,}|\.0*[1-9]\d{5,}")
_DAY_SECONDS = 86_400


class Outline(str):
    """Stands for a value that is not plain. Its `repr` begins with "<", as that of no plain value does."""

    def __repr__(self) -> str:
        return str(self)


ABSENT, DICT, LIST, TUPLE, NAMESPACE = map(Outline, ("<absent>", "<dict>", "<list>", "<tuple>", "<namespace>"))
LIVE = Outline("<live object>")  # one that a handler saves
DATA = Outline("<data>")  # whatever is not looked into, or not into all of it
TEXT, _VEIL = Outline("<text>"), "text "
_OUTLINES = {"dict": DICT, "list": LIST, "tuple": TUPLE}


class Spot(NamedTuple):
    """A place in an item."""

    node: Node
    source: Source
    owner: str  # the class of the nearest object above it
    attribute: str  # of that object, in which it lies
    outline: Outline | None = None  # None if it may be a setting
    nesting: int = 0  # how many objects of the class of `owner` lie right above that


def spots(root: Node, source: Source, path: str) -> dict[str, Spot]:
    """Return the places of an item by path. An object that is held in several is looked into at the first."""
    found, stack, seen = dict[str, Spot](), [(path, Spot(root, source, "", ""), 0)], set[Any]()
    while stack:
        path, spot, depth = stack.pop()
        node = spot.node
        is_one_value = _is_one_value(node) and bool(spot.attribute or node.type not in ("dict", "record"))
        is_other_items = node.table.item != root.table.item and spot.source is source
        is_repeated = is_other_items or depth > _DEEPEST or (id(node.graph), node.number) in seen
        seen.add((id(node.graph), node.number))
        if is_one_value and not (is_repeated and node.type in ("list", "dict", "set")):
            found[path] = spot._replace(outline=None)
        elif is_repeated or node.kind == "generator":
            found.setdefault(path, spot._replace(outline=DATA))
        elif node.type in ("object", "part"):
            found[path] = spot._replace(outline=LIVE)
            if node.kind not in _OPAQUE_KINDS and not _checks_its_settings(node):
                inner = spot.source.inside(node) if node.type == "part" else spot.source
                state = inner.graph.root(PART) if node.type == "part" else node.state
                stack.append((path, Spot(state, inner, node.class_name, ""), depth + 1))
        elif _is_data(spot) or (children := node.entries()) is None:
            found.setdefault(path, spot._replace(outline=DATA))
        else:
            named = [(key, child) for key, child in children if _may_hold_settings(path, key)]
            found.setdefault(path, spot._replace(outline=_outline_of(node) if len(named) == len(children) else DATA))
            owner, attribute = (node.class_name, "") if node.type == "record" else (spot.owner, spot.attribute)
            nesting = _nesting(spot)
            below = (
                (key, Spot(child, spot.source, owner, attribute or str(key), None, nesting))
                for key, child in reversed(named)
            )
            stack += ((join(path, key), inner_spot, depth + 1) for key, inner_spot in below)
    return found


def _checks_its_settings(node: Node) -> bool:
    """Return True for one of savegame's own objects whose loader has to see the saved values, to refuse an edit."""
    cls = imported(node.class_name) if node.class_name.startswith("savegame.") else None
    return isinstance(cls, type) and member(cls, "checks_its_settings") is True


def _may_hold_settings(path: str, key: Any) -> bool:
    is_name = type(key) is int or (type(key) is str and not key.startswith("#"))
    return is_name and key != "$loop" and not (key == "params" and ".param_groups." in path)


def _outline_of(node: Node) -> Outline:
    if node.type != "record":
        return _OUTLINES.get(node.type, DATA)
    return NAMESPACE if node.head["kind"] == "namespace" else Outline(f"<{node.class_name.partition(':')[2]} instance>")


def _nesting(spot: Spot) -> int:
    if spot.node.type != "record":
        return spot.nesting
    return spot.nesting + 1 if spot.node.class_name == spot.owner and spot.node.head["kind"] != "namespace" else 0


def _is_data(spot: Spot) -> bool:
    """Return True deep in a tree of objects, and for a wide container unless it lists envs or attributes."""
    node = spot.node
    if _nesting(spot) >= _MOST_NESTED:
        return True
    is_fields = node.type == "record" or (bool(spot.owner) and not spot.attribute and node.head.get("named"))
    if is_fields or len(node) <= _WIDEST:
        return False
    first = node.graph[int(node.graph.cells[node.graph.first[node.number] + node.positions()[0]])]
    return first.type not in ("object", "part") or first.kind in ("generator", "tensordict")


def _is_one_value(node: Node) -> bool:
    if node.type in ("enum", "value", "array") or node.type in SCALARS:
        return node.type != "bytes"
    if node.type not in ("list", "tuple", "dict", *_SETS) or len(node) > _WIDEST:
        return False
    if not len(node):
        return node.type != "dict" or node.class_name == "counter"  # as a scheduler's milestones are
    if node.type == "dict" and type(node.keys()[0]) is str:
        return False
    return all(node.graph[child].type in SCALARS - {"bytes", "bigint"} for child in node.values())


def text_of(value: Any) -> str:
    """Return a `repr` that is the same in every process, and that gives no text away."""
    return veiled(f"{{{', '.join(sorted(map(repr, value)))}}}" if type(value) is set and value else repr(value))


def veiled(text: str) -> str:
    """Return a `repr` as it may be stored: as its digest, if there is a string in it."""
    return f"{_VEIL}{digest_of(text)}" if "'" in text or '"' in text else text


def is_veiled(text: str) -> bool:
    return text.startswith(_VEIL)


def shown(value: Any) -> Any:
    """Return a plain value as it may be reported."""
    return TEXT if is_veiled(text_of(list(value.values()) if type(value) is dict else value)) else value


def values_in(found: Mapping[str, Spot], is_weight: Callable[[Spot], bool] = lambda spot: False) -> dict[str, Any]:
    """Return the plain value or the outline at each of these spots."""
    wanted = {
        path: spot
        for path, spot in found.items()
        if not is_weight(spot) and (spot.node.type == "str" or not is_secret(path))
    }
    plain = {path: spot.outline or value_of(spot.node, spot.source) for path, spot in wanted.items()}
    return {path: DATA if (value := plain.get(path, NOT_PLAIN)) is NOT_PLAIN else value for path in found}


def value_of(node: Node, source: Source) -> Any:
    """Return the value of a spot's node, or NOT_PLAIN."""
    if node.type == "array":
        spec = source.spec(node)
        if spec.grad or not is_small(spec.dtype, spec.shape):
            return NOT_PLAIN
        if spec.kind == "jax" and (spec.shards or source.leaf(node).nbytes != spec.nbytes):  # split among processes
            return NOT_PLAIN
        array = source.leaf(node).tobytes().view(spec.dtype).reshape(spec.shape)
        return (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()  # the shortest digits
    if node.type == "enum":
        return node.info["name"]
    if node.type in SCALARS:
        return _scalar(node)
    if node.class_name in ("torch.device", "datetime"):
        return NOT_PLAIN
    children = map(node.graph.__getitem__, node.values())
    found = [_scalar(child) if child.type in SCALARS else NOT_PLAIN for child in children]
    if any(value is NOT_PLAIN for value in found):
        return NOT_PLAIN
    if node.type == "value":
        return found if node.class_name in values.OF_MANY else found[0]
    if node.type == "dict":
        return dict(zip(map(str, node.keys()), found, strict=True))
    return (set if node.type in _SETS else tuple if node.type == "tuple" else list)(found)


def _scalar(node: Node) -> Any:
    value = node.plain()
    if node.type == "scalar":
        return value.item() if is_small(node.head["dtype"], ()) else NOT_PLAIN
    is_record = type(value) is str and value.startswith('{"')  # as JSON
    return NOT_PLAIN if is_record or (type(value) is int and value.bit_length() > _MOST_BITS) else value


def is_small(dtype: str, shape: tuple[int, ...]) -> bool:
    """Return whether an array is just a few numbers.

    Unsigned arrays are left out, since they are mostly the keys of generators.
    """
    is_number = dtype in ("bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64")
    return is_number and 0 < int(np.prod(shape)) <= _LONGEST_ARRAY


def is_hyperparameter(path: str) -> bool:
    return bool(_GROUP.search(path) or _INJECTED.search(path))


def role_of(path: str, spot: Spot, classes: Mapping[str, type]) -> str:
    """Return "setting" or "state" if the code tells which a value is, and else "unknown"."""
    cls = classes.get(spot.owner) or imported(spot.owner)
    if is_hyperparameter(path):
        return "setting"
    if not isinstance(cls, type) or package(cls) == "savegame":
        return "unknown"
    parameters, assigned, _ = _names_in(cls)
    is_passed = spot.attribute.lstrip("_") in parameters and not hasattr(cls, "_fields")
    if is_passed and spot.attribute != "last_epoch":  # where a scheduler starts from, and then its counter
        return "setting"
    return "state" if spot.attribute in assigned else "unknown"


def may_be_trained(spot: Spot, classes: Mapping[str, type]) -> bool:
    """Return True if a method of a value's object writes to it, other than to load a state."""
    cls = classes.get(spot.owner) or imported(spot.owner)
    return isinstance(cls, type) and spot.attribute in assigned_by(cls)


def assigned_by(cls: Any) -> frozenset[str]:
    """Return the attributes that a class's methods write to, apart from constructors and loaders."""
    return _names_in(cls)[2]


@per_class
def _names_in(cls: Any) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """Return three sets of a class's names.

    They are its constructors' parameters, the attributes that its other methods write to, and those attributes without
    the ones that only loaders write.
    """
    parameters, assigned, trained = set[str](), set[str](), set[str]()
    for base in bases(cls):
        for name, held in records.members_of(base).items():
            function = inspect.unwrap(held) if type(held) is types.FunctionType else None
            if (code := getattr(function, "__code__", None)) is None:
                continue
            if name not in ("__init__", "__post_init__"):
                assigned.update(written := set(_written_by(code)))
                trained.update(() if name in _LOADERS else written)
            elif "__dataclass_fields__" not in vars(base):  # whose constructor takes state as well
                parameters.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return frozenset(parameters), frozenset(assigned), frozenset(trained)


def _written_by(code: types.CodeType) -> Iterator[str]:
    """Yield the attributes that this code writes to, as by `self.x = 1` or `self.x[i] = 1`."""
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        is_indexed = step.opname == "LOAD_ATTR" and any(
            one.opname == "STORE_SUBSCR" for one in steps[index : index + 3]
        )
        if step.opname == "STORE_ATTR" or is_indexed:
            yield step.argval


def looks_drawn(text: str) -> bool:
    """Return True if the `repr` of a value has more digits than anyone types."""
    return _MANY_DIGITS.search(text) is not None


def tells_time(path: str, text: str) -> bool:
    """Return True for a reading of the clock or the like, which is new at every start."""
    name = last_name(path)
    if "seed" in name.lower():
        return False
    is_round = len(re.sub(r"\D", "", text).strip("0")) <= 4  # as in `max_time = 3600`
    if _PROCESS_NAME.fullmatch(name) or (_TIMER_NAME.fullmatch(name) and not is_round):
        return True
    return has_timestamp(text)


def has_timestamp(text: str) -> bool:
    """Return True if a text holds a time within a day of now, counted from 1970."""
    return any(abs(int(digits) - time.time()) < _DAY_SECONDS for digits in _EPOCH.findall(text))
