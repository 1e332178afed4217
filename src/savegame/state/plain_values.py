"""Finds the plain values in a tree that a script could have set: numbers, names, and small collections of them."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import Leaf
from savegame.format import nodes
from savegame.format.nodes import Node, join
from savegame.state import records, values
from savegame.state.lineage import package

_WIDEST = 100  # a container of more entries holds data
_LONGEST_ARRAY = 16
_MOST_BITS = 1024  # Python refuses to print a much larger integer
_OPAQUE_KINDS = ("module", "space", "transitions")  # a module's settings stay the script's anyway
_SETS = ("set", "frozenset")
_LOADERS = ("load_state_dict", "__setstate__")
_GROUP = re.compile(r"\.param_groups\.\d+\.[^.]+$")
_INJECTED = re.compile(r"\.hyperparams\.[^.]+$")  # by optax
_TIMER_NAME = re.compile(r"(.*_)?(time|t0|timestamp)|t_start")
_PROCESS_NAME = re.compile(r"(.*_)?pid")
_SECRET = re.compile(
    r"(.*_)?(secret(_.*)?|passw(or)?d|authkey|credentials?|api_?key|access_key|(access|auth|api|hf|hub)_token)|token",
    re.IGNORECASE,
)
_EPOCH = re.compile(r"(?<!\d)(?<!\d\.)(\d{10})(?:\d{3}){0,3}(?!\d)")
_MANY_DIGITS = re.compile(r"[1-9]\d*\.\d{5,}|\.0*[1-9]\d{5,}")
_DAY_SECONDS = 86_400
NOT_PLAIN: Any = object()


class Outline(str):
    """Stands for a value that is not plain. Its `repr` begins with "<", as that of no plain value does."""

    def __repr__(self) -> str:
        return str(self)


ABSENT, DICT, LIST, TUPLE, NAMESPACE = map(Outline, ("<absent>", "<dict>", "<list>", "<tuple>", "<namespace>"))
LIVE = Outline("<live object>")  # one that a handler saves
DATA = Outline("<data>")  # whatever is not looked into, or not into all of it
_OUTLINES = {"dict": DICT, "list": LIST, "tuple": TUPLE}


class Spot(NamedTuple):
    """A place in a tree."""

    node: Node
    owner: str  # the class of the nearest object above it
    attribute: str  # of that object, in which it lies
    outline: Outline | None = None  # None if it may be a setting


def spots(tree: Node, path: str) -> dict[str, Spot]:
    found, stack = dict[str, Spot](), [(path, Spot(tree, "", ""))]
    while stack:
        path, spot = stack.pop()
        node, tag = spot.node, nodes.tag_of(spot.node)
        if tag in ("object", "part"):
            found[path] = spot._replace(outline=LIVE)
            if node.get("kind") not in _OPAQUE_KINDS:
                stack.append((path, Spot(node["v"], node.get("class", ""), "")))
        elif _is_one_value(node) and (spot.attribute or tag not in ("dict", "record")):
            found[path] = spot._replace(outline=None)
        elif (children := nodes.children(node)) is None or _is_data(spot, children):
            found.setdefault(path, spot._replace(outline=DATA))
        else:
            named = [(key, child) for key, child in children if _may_hold_settings(path, key)]
            found.setdefault(path, spot._replace(outline=_outline_of(node) if len(named) == len(children) else DATA))
            owner, attribute = (node["class"], "") if tag == "record" else (spot.owner, spot.attribute)
            stack += ((join(path, key), Spot(child, owner, attribute or str(key))) for key, child in reversed(named))
    return found


def _may_hold_settings(path: str, key: Any) -> bool:
    return type(key) in (str, int) and key != "$loop" and not (key == "params" and ".param_groups." in path)


def _outline_of(node: Node) -> Outline:
    if (tag := nodes.tag_of(node)) != "record":
        return _OUTLINES.get(tag, DATA)
    return NAMESPACE if node["kind"] == "namespace" else Outline(f"<{node['class'].partition(':')[2]} instance>")


def _is_data(spot: Spot, children: list[tuple[Any, Node]]) -> bool:
    """A wide container is, unless it lists envs or is the attributes of one object."""
    is_fields = nodes.tag_of(spot.node) == "record" or (bool(spot.owner) and not spot.attribute)
    return len(children) > _WIDEST and not is_fields and nodes.tag_of(children[0][1]) not in ("object", "part")


def _is_one_value(node: Node) -> bool:
    tag = nodes.tag_of(node)
    if tag in ("plain", "int", "float", "str", "scalar", "enum", "value", "array"):
        return True
    children = _members(node) if tag in ("list", "tuple", "dict", *_SETS) else None
    if children == [] and (tag != "dict" or node.get("class") == "counter"):  # as a scheduler's milestones are
        return True
    if not children or len(children) > _WIDEST or (tag == "dict" and type(children[0][0]) is str):
        return False
    return all(nodes.tag_of(child) in ("plain", "float", "scalar") for _, child in children)


def _members(node: Node) -> list[tuple[Any, Node]] | None:
    return nodes.children(node["v"] if nodes.tag_of(node) in _SETS else node)


def text_of(value: Any) -> str:
    """A `repr` that is the same in every process."""
    return f"{{{', '.join(sorted(map(repr, value)))}}}" if type(value) is set and value else repr(value)


def values_in(found: Mapping[str, Spot], leaf_at: Callable[[int], Leaf | None]) -> dict[str, Any]:
    """The plain value or the outline at each of these spots."""
    values = {path: one.outline or value_of(one.node, leaf_at) for path, one in found.items() if not is_secret(path)}
    return {path: DATA if (value := values.get(path, NOT_PLAIN)) is NOT_PLAIN else value for path in found}


def value_of(node: Node, leaf_at: Callable[[int], Leaf | None]) -> Any:
    """Of a spot's node, or NOT_PLAIN. `leaf_at` gives an array, if that is small enough to be a setting."""
    tag = nodes.tag_of(node)
    if tag == "plain":
        return NOT_PLAIN if type(node) is str and node.startswith('{"') else node  # JSON is some record
    if tag == "array":
        leaf = leaf_at(node["i"])
        if leaf is None:
            return NOT_PLAIN
        array = leaf.tobytes().view(leaf.dtype).reshape(leaf.shape)
        return (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()  # the shortest digits
    if tag == "enum":
        return node["name"]
    if (children := _members(node)) is not None:
        found = {str(key): value_of(child, leaf_at) for key, child in children}
        if any(one is NOT_PLAIN for one in found.values()):
            return NOT_PLAIN
        return found if tag == "dict" else (set if tag in _SETS else tuple if tag == "tuple" else list)(found.values())
    if tag == "value":
        return NOT_PLAIN if nodes.arrays_in(node) or node["class"] in ("torch.device", "datetime") else node["v"]
    decoded = values.decode(node, node["v"]) if tag != "scalar" or is_small(node["dtype"], ()) else NOT_PLAIN
    if type(decoded) is int and decoded.bit_length() > _MOST_BITS:
        return NOT_PLAIN
    return decoded.item() if isinstance(decoded, np.generic) else decoded


def is_small(dtype: str, shape: tuple[int, ...]) -> bool:
    """Unsigned arrays are left out, since they are mostly the keys of generators."""
    is_number = dtype in ("bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64")
    return is_number and 0 < int(np.prod(shape)) <= _LONGEST_ARRAY


def is_hyperparameter(path: str) -> bool:
    return bool(_GROUP.search(path) or _INJECTED.search(path))


def role_of(path: str, spot: Spot, classes: Mapping[str, type]) -> str:
    """Either "setting" or "state" if the code tells, and else "unknown"."""
    cls = classes.get(spot.owner) or records.imported(spot.owner)
    if is_hyperparameter(path):
        return "setting"
    if not isinstance(cls, type) or package(cls) == "savegame":
        return "unknown"
    parameters, assigned, _ = _names_in(cls)  # type: ignore[arg-type]
    is_passed = spot.attribute.lstrip("_") in parameters and not hasattr(cls, "_fields")
    if is_passed and spot.attribute != "last_epoch":  # where a scheduler starts from, and then its counter
        return "setting"
    return "state" if spot.attribute in assigned else "unknown"


def may_be_trained(spot: Spot, classes: Mapping[str, type]) -> bool:
    """Whether a method of its object writes to it, other than to load a state."""
    cls = classes.get(spot.owner) or records.imported(spot.owner)
    return isinstance(cls, type) and spot.attribute in assigned_by(cls)


def assigned_by(cls: Any) -> frozenset[str]:
    """The attributes that its methods write to, apart from constructors and loaders."""
    return _names_in(cls)[2]


@functools.lru_cache(maxsize=1024)
def _names_in(cls: Any) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """Its constructors' parameters, the attributes that its other methods write to, and those but for loading."""
    parameters, assigned, trained = set[str](), set[str](), set[str]()
    for base in cls.__mro__:
        for name, member in records.members_of(base).items():
            function = inspect.unwrap(member) if type(member) is types.FunctionType else None
            if (code := getattr(function, "__code__", None)) is None:
                continue
            if name not in ("__init__", "__post_init__"):
                assigned.update(written := set(_written_by(code)))
                trained.update(() if name in _LOADERS else written)
            elif "__dataclass_fields__" not in vars(base):  # whose constructor takes state as well
                parameters.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return frozenset(parameters), frozenset(assigned), frozenset(trained)


def _written_by(code: types.CodeType) -> Iterator[str]:
    """As by `self.x = 1` or `self.x[i] = 1`."""
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        is_indexed = step.opname == "LOAD_ATTR" and any(
            one.opname == "STORE_SUBSCR" for one in steps[index : index + 3]
        )
        if step.opname == "STORE_ATTR" or is_indexed:
            yield step.argval


def looks_drawn(text: str) -> bool:
    """Whether the `repr` of a value has more digits than anyone types."""
    return _MANY_DIGITS.search(text) is not None


def is_secret(path: str) -> bool:
    """Such a value is neither stored for comparison nor printed."""
    return _SECRET.fullmatch(path.rpartition(".")[2].rstrip("'")) is not None


def tells_time(path: str, text: str) -> bool:
    """Whether a value is a reading of the clock or the like, which is new at every start."""
    name = path.rpartition(".")[2].rstrip("'")
    if "seed" in name.lower():
        return False
    is_round = len(re.sub(r"\D", "", text).strip("0")) <= 4  # as in `max_time = 3600`
    if _PROCESS_NAME.fullmatch(name) or (_TIMER_NAME.fullmatch(name) and not is_round):
        return True
    return has_timestamp(text)


def has_timestamp(text: str) -> bool:
    """Whether it holds a time within a day of now, counted from 1970."""
    return any(abs(int(digits) - time.time()) < _DAY_SECONDS for digits in _EPOCH.findall(text))
