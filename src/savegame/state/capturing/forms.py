"""How the objects of each kind become the rows of a table. Every function here takes a whole list of one class.

Another thread may change a container meanwhile, so each is read by one call, which the GIL makes atomic.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). *Extras* are what training
has done to an object beyond its own state (`extras.py`).
"""

from __future__ import annotations

import builtins
import collections
import sys
from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import numpy as np

from savegame.arrays import bulk, is_tensor
from savegame.format import dtypes
from savegame.snapshot.sources import Group
from savegame.state import kinds
from savegame.state.capturing.array_forms import store_arrays, store_shards
from savegame.state.capturing.batches import (
    Batch,
    Flaw,
    Literal,
    Redirect,
    Results,
    flawed,
    parents_of,
    unstorable,
)
from savegame.state.kinds import loaders, outputs
from savegame.state.kinds.base import PROTOCOL, Kind, Scope, has_state_dict
from savegame.state.kinds.envs import layers
from savegame.state.objects import native_code, records, set_layouts, values
from savegame.state.objects.lineage import class_name, inherits, member, per_class
from savegame.state.objects.records import CONTAINERS, DICTS, FACTORIES

_INTEGERS_AT_ONCE = 4096  # so that one long integer, as a generator has, slows only a few others down
_FACTORY_NAMES = {id(factory): name for name, factory in FACTORIES.items()}
_ALIAS = "__orig_class__"  # where `typing` notes which generic alias made an object
_ADDRESS = Flaw("is an address in this process, and what lies there cannot be read. Give its owner a state_dict()")


def _as_they_are(name: str) -> Callable[[list[Any], Kind, Scope], Results]:
    return lambda found, kind, scope: iter([Batch(name, data=found)])


def _floats(found: list[Any], kind: Kind, scope: Scope) -> Results:
    """Store them as numbers. A library's NaN gets a table of its own, since containers tell it by its identity."""
    numbers = np.fromiter(found, np.float64, len(found))
    if not np.isnan(numbers).any():
        yield Batch("float", data=numbers)
        return
    ids, is_left = bulk.ids_in(found), np.ones(len(found), bool)
    for name, nan in values.NANS.items():
        if len(picks := np.flatnonzero(is_left & (ids == id(nan)))):
            is_left[picks] = False
            yield Batch("float", picks, {"kind": name}, data=numbers[picks])
    if is_left.any():
        yield Batch("float", np.flatnonzero(is_left), data=numbers[is_left])


def _integers(found: list[Any], kind: Kind, scope: Scope) -> Results:
    numbers, is_long, rest = np.empty(len(found), np.int64), np.zeros(len(found), bool), iter(found)
    for start in range(0, len(found), _INTEGERS_AT_ONCE):
        span = slice(start, min(start + _INTEGERS_AT_ONCE, len(found)))
        try:
            numbers[span] = np.fromiter(rest, np.int64, span.stop - start)
        except OverflowError:
            is_long[span] = [not -(1 << 63) <= number < 1 << 63 for number in found[span]]
            numbers[span] = [0 if long else number for number, long in zip(found[span], is_long[span], strict=True)]
            rest.__setstate__(span.stop)  # type: ignore[attr-defined]
    if not is_long.any():
        yield Batch("int", data=numbers)
        return
    if not is_long.all():
        yield Batch("int", np.flatnonzero(~is_long), data=numbers[~is_long])
    yield Batch("bigint", long := np.flatnonzero(is_long), data=bulk.take(found, long))


def _scalars(found: list[Any], kind: Kind, scope: Scope) -> Results:
    """Store NumPy's scalars. NumPy's. An empty string has a dtype of no size, so each is asked as an array."""
    is_number = found[0].dtype.kind in "biufc"
    for dtype, picks in [(found[0].dtype, None)] if is_number else bulk.group([np.asarray(one).dtype for one in found]):
        try:
            head = {"dtype": dtypes.numpy_name(dtype)}
        except TypeError as error:
            yield flawed(picks, len(found), unstorable(error))
        else:
            yield Batch("scalar", picks, head, data=np.array(bulk.take(found, picks), dtype))


@per_class
def _container_of(cls: type) -> tuple[str, Any]:
    return next((name, base) for name, base in CONTAINERS.items() if inherits(cls, [base]))


def _sequences(found: list[Any], kind: Kind, scope: Scope) -> Results:
    cls = type(found[0])
    name, base = _container_of(cls)
    if cls is base:
        rows = found if base is tuple else list(map(tuple, found))
    else:
        rows = list(map(tuple, map(base.__iter__, found)))
    lengths = list(map(collections.deque.maxlen.__get__, found)) if name == "deque" else [None]  # type: ignore[attr-defined]
    layouts = set_layouts.read(found) if base in (set, frozenset) else None
    for maxlen, picks in bulk.group(lengths):
        head = {} if maxlen is None else {"maxlen": maxlen}
        if cls is base:
            yield parents_of(name, picks, head, bulk.take(rows, picks), data=layouts)
        else:
            positions = range(len(found)) if picks is None else picks
            head["class"] = class_name(cls)
            for at in map(int, positions):
                yield _with_attributes(name, at, head, rows[at], _attributes(found[at]), data=layouts and [layouts[at]])


def _attributes(container: Any) -> dict[str, Any]:
    """Return those of an instance of a container's subclass."""
    slots = records.slots_of(type(container))
    return (
        records.fields_of(container) if slots and not isinstance(container, tuple) else dict(records.dict_of(container))
    )


def _with_attributes(name: str, at: int, head: dict[str, Any], row: Any, fields: dict[str, Any], **more: Any) -> Batch:
    if not fields:
        return parents_of(name, [at], head, [row], **more)
    return parents_of(name, [at], {**head, "attrs": True}, [(*row, fields)], made_up=[fields], **more)


def _keys_and_values(found: list[dict[Any, Any]]) -> tuple[list[tuple[Any, ...]], list[Any]]:
    """Return the keys of each dict, and the values of all in one list. One call reads both."""
    values = bulk.joined(chain([map(tuple, found)], map(dict.values, found)))
    keys = values[: len(found)]
    del values[: len(found)]
    return keys, values


def _entries(found: list[dict[Any, Any]]) -> tuple[dict[str, Any], list[Any], list[int]]:
    """Return the head, the children and their counts. Dicts whose keys are all text share the tuples of their keys."""
    if _are_texts(list(islice(found[0], 1))):
        keys, values = _keys_and_values(found)
        if _are_texts(bulk.joined(keys)):
            return {"named": True}, *_names_first(list(map(dict[Any, Any]().setdefault, keys, keys)), values)
    children = bulk.joined(chain([map(len, found)], map(chain.from_iterable, map(dict.items, found))))
    counts = list(map((2).__mul__, children[: len(found)]))
    del children[: len(found)]
    return {}, children, counts


def _names_first(names: list[tuple[str, ...]], values: list[Any]) -> tuple[list[Any], list[int]]:
    """Return the children of some dicts and their counts. Each has its names, and then its share of the values."""
    if not values:
        return names, [1] * len(names)
    if len(names) < bulk.MANY:
        rest = iter(values)
        rows = [(its, *islice(rest, len(its))) for its in names]
        return bulk.joined(rows), list(map(len, rows))
    counts = np.fromiter(map(len, names), np.int64, len(names)) + 1
    is_name = np.zeros(len(names) + len(values), bool)
    is_name[np.cumsum(counts) - counts] = True
    children = np.empty(len(is_name), np.intp)
    children[is_name], children[~is_name] = bulk.ids_in(names), bulk.ids_in(values)
    return bulk.objects_of((names, values), children), counts.tolist()


def _are_texts(keys: list[Any]) -> bool:
    return bulk.are_all(keys, str)


def _dicts(found: list[Any], kind: Kind, scope: Scope) -> Results:
    cls = type(found[0])
    if cls is dict:
        picks = None
        if bulk.has(found, vars(builtins)):  # `eval` has put it into a namespace, and would again
            yield Batch("keep", [at for at, one in enumerate(found) if one is vars(builtins)], data=[{}])
            picks = [at for at, one in enumerate(found) if one is not vars(builtins)]
        if picks != []:
            yield Batch("dict", picks, *_entries(bulk.take(found, picks)))
        return
    head = {"class": next((name for name, known in DICTS.items() if known is cls), None) or class_name(cls)}
    copies, is_standard = _copies(cls, found), cls in DICTS.values()
    own_dict, has_slots = records.dict_reader(cls), bool(records.slots_of(cls))
    usual: dict[str | None, list[int]] = {}  # by the name of their factory
    for at, value in enumerate(found):
        factory = value.default_factory if isinstance(value, collections.defaultdict) else None
        if not is_standard and has_state_dict(value):
            yield Redirect(kinds.STATE_DICT, [at])
        elif own_dict(value) or has_slots or (factory is not None and id(factory) not in _FACTORY_NAMES):
            yield _unusual_dict(value, at, head, copies[at], scope)
        else:
            usual.setdefault(_FACTORY_NAMES.get(id(factory)), []).append(at)
    for name, picks in usual.items():
        named, children, counts = _entries(bulk.take(copies, picks))
        yield Batch("dict", picks, head | named | ({"factory": name} if name else {}), children, counts)


def _copies(cls: type, found: list[Any]) -> list[dict[Any, Any]]:
    """Return plain dicts with the entries of these, without running any code of their class."""
    if member(cls, "__iter__") is dict.__iter__:
        return list(map(dict.copy, found))
    base: Any = collections.OrderedDict if inherits(cls, [collections.OrderedDict]) else dict
    return list(map(dict, map(list, map(base.items, found))))


def _unusual_dict(value: Any, at: int, head: dict[str, Any], copy: dict[Any, Any], scope: Scope) -> Batch:
    """Return the batch of one dict that has attributes or a factory."""
    named, children, _ = _entries([copy])
    head, fields = head | named, {}
    if records.dict_of(value) is value:
        head["self"] = True
    else:
        fields = _attributes(value)
    if factory := getattr(value, "default_factory", None) if isinstance(value, collections.defaultdict) else None:
        if name := _FACTORY_NAMES.get(id(factory)):
            head["factory"] = name
        else:
            fields["default_factory"] = factory
    if scope.group is None and not scope.in_blueprint and _is_state_dict(fields.get("_metadata"), copy):
        scope = scope._replace(group=Group("", whole=True))
    return _with_attributes("dict", at, head, children, fields, scope=scope)


def _is_state_dict(metadata: Any, entries: dict[Any, Any]) -> bool:
    """Return True for what a module's `state_dict()` gave. It gets a file that other tools can load into the module."""
    has_version = isinstance(metadata, dict) and isinstance(metadata.get(""), dict) and "version" in metadata[""]
    return has_version and bool(entries) and all(map(is_tensor, entries.values()))


def _records(found: list[Any], kind: Kind, scope: Scope) -> Results:
    cls: Any = type(found[0])
    head = {"class": class_name(cls), "kind": records.record_kind(cls) or "object"}
    if head["kind"] == "namedtuple":
        yield parents_of("record", None, {**head, "keys": tuple(cls._fields)}, found)
        return
    every_key, children = _keys_and_values(_fields(found, scope))
    for keys, picks in bulk.group(every_key):
        if not _are_texts(list(keys)):
            yield Redirect(kinds.unknown(cls), picks)
        elif (
            not set(PROTOCOL).isdisjoint(keys)
            and id(cls) not in scope.plain
            and has_state_dict(bulk.take(found, picks)[0])
        ):
            yield Redirect(kinds.STATE_DICT, picks)
        elif picks is None and _ALIAS not in keys:
            yield Batch("record", None, {**head, "keys": keys}, children, [len(keys)] * len(found))
        else:
            sizes = np.fromiter(map(len, every_key), np.int64, len(found))
            starts = (np.cumsum(sizes) - sizes)[slice(None) if picks is None else picks]
            kept = {name: at for at, name in enumerate(keys) if name != _ALIAS}
            chosen = bulk.take(children, np.add.outer(starts, np.array(list(kept.values()), np.int64)).ravel())
            yield Batch("record", picks, {**head, "keys": tuple(kept)}, chosen, [len(kept)] * len(starts))


def _fields(found: list[Any], scope: Scope) -> list[dict[str, Any]]:
    """Return the attributes to store of some objects of one class. These may be the objects' own dicts."""
    cls = type(found[0])
    fields = list(map(records.fields_of if records.slots_of(cls) else records.dict_reader(cls), found))
    if scope.in_blueprint and layers.is_env_class(cls) and layers.holds_envs(found[0]):
        fields = list(map(layers.without_constructors, fields))
    if wiring := outputs.wiring_of(cls):
        fields = [{name: value for name, value in own.copy().items() if name not in wiring} for own in fields]
    classes = list(map(type, fields[0].values()))
    if native_code.used_by(cls).natives or any(map(native_code.is_foreign, classes)):
        return _without_addresses(fields, {"flaw": _ADDRESS})
    if "warp" in sys.modules and any(map(outputs.is_of_runtime, classes)):
        return _without_addresses(fields, {})  # they name parts of that runtime, as the `id` of a mesh does
    return fields


def _without_addresses(fields: list[dict[str, Any]], info: dict[str, Any]) -> list[dict[str, Any]]:
    """Leave each address among some objects' attributes as the script has it. `info` may make a gap of it."""
    addresses = native_code.Addresses()
    return [
        {name: Literal("keep", info=dict(info)) if addresses.are_in(one) else one for name, one in own.items()}
        for own in map(dict.copy, fields)
    ]


def _stand_ins(found: list[Any], kind: Kind, scope: Scope) -> Results:
    """Store the records that `load` gave for objects whose class was not at hand, as those objects were stored."""
    for at, record in enumerate(found):
        fields = records.fields_of(record)
        if records.stored_as(record) == "enum":
            yield parents_of("enum", [at], {"class": record.type_name}, [[record[1]]], data=[{"name": record[0]}])
        else:
            head = {"class": record.type_name, "kind": records.stored_as(record), "keys": tuple(fields)}
            yield parents_of("record", [at], head, [fields.values()])


def _enums(found: list[Any], kind: Kind, scope: Scope) -> Results:
    rows = [[member.value if isinstance(member.value, int | float | str) else None] for member in found]
    names = [{"name": member.name} for member in found]
    yield parents_of("enum", None, {"class": class_name(type(found[0]))}, rows, data=names)


def _values(found: list[Any], kind: Kind, scope: Scope) -> Results:
    apart = list(map(_taken_apart, found))
    for name, picks in bulk.group([name for name, _ in apart]):
        if isinstance(name, Flaw):
            yield flawed(picks, len(found), name)
        else:
            rows = [arguments for _, arguments in bulk.take(apart, picks)]
            yield parents_of("value", picks, {"class": name}, rows, scope=Scope(private=True, opaque=True))


def _taken_apart(value: Any) -> tuple[str | Flaw, list[Any]]:
    try:
        return values.take_apart(value) or (_unknown_flaw(type(value), kinds.unknown(type(value))), [])
    except TypeError as error:
        return unstorable(error), []


def _unknown_flaw(cls: type, kind: Kind) -> Flaw:
    name = class_name(cls).partition(":")[2]
    return Flaw(
        str(kind.reason),
        f"a value of type {name} cannot be stored. Give it state_dict() and load_state_dict(), wrap it in "
        f"savegame.attrs(), or call savegame.register({name}, save=..., load=...).",
    )


def _unknowns(found: list[Any], kind: Kind, scope: Scope) -> Results:
    for has_protocol, picks in bulk.group(list(map(has_state_dict, found))):
        yield Redirect(kinds.STATE_DICT, picks) if has_protocol else flawed(picks, len(found), refusal(found[0], kind))


def refusal(value: Any, kind: Kind | None = None) -> Flaw:
    """Return the flaw of a value that nothing can save."""
    return _unknown_flaw(type(value), kind or kinds.unknown(type(value)))


def gap_reason(value: Any) -> str:
    """Return why a value that nothing can save is a gap."""
    if outputs.hides_state(value):
        return outputs.loader_reason(type(value))
    return str(kinds.kind_of(value).reason or kinds.unknown(type(value)).reason)


def _loaders(found: list[Any], kind: Kind, scope: Scope) -> Results:
    """Leave idle loaders live, and mark the others as flawed.

    The census has the dataset, the sampler and the generator of each.
    """
    for is_idle, picks in bulk.group(list(map(loaders.is_idle, found))):
        reason = outputs.loader_reason(type(found[0]))
        yield Redirect(kinds.OUTPUT, picks) if is_idle else flawed(picks, len(found), Flaw(reason))


def _kept(found: list[Any], kind: Kind, scope: Scope) -> Results:
    """Store nothing for code, outputs and lazy parameters. The capture names them, once it knows their paths."""
    yield Batch("keep", data=[None] * len(found))


def _literals(found: list[Any], kind: Kind, scope: Scope) -> Results:
    for at, node in enumerate(found):
        made_up = node.children[1:] if node.type == "extras" else ()
        yield parents_of(
            node.type, [at], node.head, [node.children], data=[node.info], scope=node.scope, made_up=made_up
        )


FORMS: dict[str, Callable[[list[Any], Kind, Scope], Results]] = {
    **{name: _as_they_are(name) for name in ("str", "bytes", "part")},
    "none": lambda found, kind, scope: iter([Batch("none")]),
    "bytearray": lambda found, kind, scope: iter([Batch("bytearray", data=list(map(bytes, found)))]),
    "bool": lambda found, kind, scope: iter([Batch("bool", data=np.fromiter(found, np.bool_, len(found)))]),
    "float": _floats,
    "int": _integers,
    "scalar": _scalars,
    "sequence": _sequences,
    "dict": _dicts,
    "record": _records,
    "stand-in": _stand_ins,
    "enum": _enums,
    "value": _values,
    "array": store_arrays,
    "shard": store_shards,
    "literal": _literals,
    "unknown": _unknowns,
    "loader": _loaders,
    **dict.fromkeys(("code", "output", "lazy"), _kept),
}
