"""The tables of pandas, saved column by column, and their parts. Their own blocks are partly native.

A `GroupBy`, a window or a resampler is a plain object whose attributes are of these kinds.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from savegame.format.graph import Node
from savegame.format.manifest import Gap
from savegame.state.kinds.base import MISSING, Captured, Handler, Kind, Place, Saved, Scope
from savegame.state.objects.lineage import lineage, package, short_name

_OTHER_DTYPE = "has the dtype %s, which is stored as plain objects. Convert it with astype()"


def kind_of(cls: type) -> Kind | None:
    if package(cls) != "pandas":
        return None
    if short_name(cls) in ("pandas.DataFrame", "pandas.Series"):
        return TABLE
    name = next((name for name in _VALUES if f"pandas.{name}" in lineage(cls)), None)
    if name in ("BaseOffset", "ExtensionDtype"):
        return Kind("object", refine=lambda value: VALUE if _has_name(value) else None)  # type: ignore[arg-type,return-value]
    return VALUE if name else next((kind for base, kind in _PARTS.items() if base in lineage(cls)), None)


def _saved_values(column: Any) -> dict[str, Any]:
    """Return the state of a `Series`'s values, or of an index of one level."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, np.dtype):
        return {"values": column.to_numpy()}
    if isinstance(dtype, pandas.CategoricalDtype):
        return {"values": column.array.codes, "categories": _saved_index(dtype.categories), "ordered": dtype.ordered}
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return {"values": column.array.tz_convert(None).to_numpy(), "zone": str(dtype.tz)}
    values = np.where(column.isna(), None, column.to_numpy(object))
    return {"values": values, "dtype": str(dtype)} if _is_named(dtype) else {"values": values}


def _is_named(dtype: Any) -> bool:
    try:
        return bool(sys.modules["pandas"].api.types.pandas_dtype(str(dtype)) == dtype)
    except (TypeError, NotImplementedError):
        return False


def _built_values(state: dict[str, Any]) -> Any:
    pandas, values = sys.modules["pandas"], state["values"]
    if "categories" in state:
        return pandas.Categorical.from_codes(values, _built_index(state["categories"]), state["ordered"])
    if "zone" in state:
        return pandas.array(values).tz_localize("UTC").tz_convert(state["zone"])
    return pandas.array(values, state["dtype"]) if "dtype" in state else values


def _saved_index(index: Any) -> dict[str, Any]:
    if type(index).__name__ == "RangeIndex":
        return {"range": range(index.start, index.stop, index.step), "names": [index.name]}
    if type(index).__name__ == "MultiIndex":
        return {"levels": list(map(_saved_index, index.levels)), "codes": list(index.codes), "names": list(index.names)}
    return {**_saved_values(index), "names": [index.name], "freq": getattr(index, "freqstr", None)}


def _built_index(state: dict[str, Any]) -> Any:
    pandas, names = sys.modules["pandas"], state["names"]
    if "range" in state:
        return pandas.RangeIndex.from_range(state["range"], names[0])
    if "levels" in state:
        return pandas.MultiIndex(list(map(_built_index, state["levels"])), state["codes"], names=names)
    values = _built_values(state)
    index = pandas.Index(values, values.dtype, name=names[0], tupleize_cols=False)
    return type(index)(index, freq=state["freq"]) if state["freq"] else index


def _columns(table: Any) -> Iterator[Any]:
    return iter([table]) if table.ndim == 1 else (column for _, column in table.items())


def _built(state: dict[str, Any]) -> Any:
    pandas = sys.modules["pandas"]
    columns = [pandas.Series(values, dtype=values.dtype, copy=True) for values in map(_built_values, state["data"])]
    index = _built_index(state["index"])
    if "columns" in state:
        table = pandas.DataFrame(dict(enumerate(columns)), pandas.RangeIndex(len(index)))
        table.columns = _built_index(state["columns"])
    else:
        table, table.name = columns[0], state["name"]
    table.index, table.attrs = index, state["attrs"]
    return table


def _gaps(columns: list[Any], states: list[dict[str, Any]]) -> list[Gap]:
    pairs = zip(columns, states, strict=True)
    unnamed = (one.dtype for one, saved in pairs if len(saved) == 1 and not isinstance(one.dtype, np.dtype))
    return [Gap("", _OTHER_DTYPE % dtype) for dtype in unnamed]


class _Built(Handler):
    builds = True

    def build(self, state: Any) -> Any:
        raise NotImplementedError

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        return self.build if "pandas" in sys.modules else None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return self.build(state)


class TableHandler(_Built):
    name = "table"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        columns = list(_columns(obj))
        state = {"data": list(map(_saved_values, columns)), "index": _saved_index(obj.index), "attrs": obj.attrs}
        state |= {"name": obj.name} if obj.ndim == 1 else {"columns": _saved_index(obj.columns)}
        return Captured(state, gaps=_gaps(columns, state["data"]))

    def build(self, state: Any) -> Any:
        return _built(state)

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        table = _built(state)
        if type(table) is not type(obj):
            return table
        obj.__init__(table)
        obj.attrs = table.attrs
        return obj


class IndexHandler(_Built):
    name = "table index"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(_saved_index(obj))

    def build(self, state: Any) -> Any:
        return _built_index(state)

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return obj if obj.identical(index := self.build(state)) else index


class ColumnHandler(_Built):
    """An `ExtensionArray`, such as a `Categorical`."""

    name = "table column"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        column = sys.modules["pandas"].Series(obj, dtype=obj.dtype, copy=False)
        state = _saved_values(column)
        return Captured(state, gaps=_gaps([column], [state]))

    def build(self, state: Any) -> Any:
        values = _built_values(state)
        return sys.modules["pandas"].Series(values, dtype=values.dtype, copy=True).array

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        column = self.build(state)
        if (obj.dtype, len(obj)) != (column.dtype, len(column)) or getattr(obj, "_readonly", False):
            return column
        if not obj.equals(column):
            obj[:] = column
        return obj


class IndexerHandler(_Built):
    """What `loc`, `iloc`, `at` or `iat` gives."""

    name = "table indexer"
    place = Place.LOOSE

    def scope(self, outer: Scope) -> Scope:
        return outer

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured({"table": obj.obj, "name": obj.name, "axis": getattr(obj, "axis", None)})

    def build(self, state: Any) -> Any:
        table = state["table"]
        indexer = {"loc": table.loc, "iloc": table.iloc, "at": table.at, "iat": table.iat}[state["name"]]
        return indexer if state["axis"] is None else indexer(state["axis"])


class ValueHandler(_Built):
    """A scalar, an offset or a dtype. Its state is the name of its base class, and then its arguments."""

    name = "table value"
    frozen = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        name = next(name for name in _VALUES if f"pandas.{name}" in lineage(type(obj)))
        return Captured((name, *_VALUES[name][0](obj)))

    def build(self, state: Any) -> Any:
        return _VALUES[state[0]][1](sys.modules["pandas"], *state[1:])


def _has_name(value: Any) -> bool:
    """Return True for an offset or a dtype that its name gives again."""
    if not hasattr(value, "freqstr"):
        return _is_named(value)
    try:
        return bool(sys.modules["pandas"].tseries.frequencies.to_offset(value.freqstr) == value)
    except ValueError:
        return False


def _moment(pandas: Any, utc: np.datetime64, zone: str | None) -> Any:
    return pandas.Timestamp(utc) if zone is None else pandas.Timestamp(utc).tz_localize("UTC").tz_convert(zone)


_VALUES: dict[str, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {  # by base class
    "NaTType": (lambda value: (), lambda pandas: pandas.NaT),
    "NAType": (lambda value: (), lambda pandas: pandas.NA),
    "Timestamp": (lambda value: (value.asm8, value.tz and str(value.tz)), _moment),
    "Timedelta": (lambda value: (value.asm8,), lambda pandas, span: pandas.Timedelta(span)),
    "Period": (
        lambda value: (value.ordinal, value.freqstr),
        lambda pandas, ordinal, freq: pandas.Period(ordinal=ordinal, freq=freq),
    ),
    "Interval": (lambda value: (value.left, value.right, value.closed), lambda pandas, *ends: pandas.Interval(*ends)),
    "BaseOffset": (lambda value: (value.freqstr,), lambda pandas, name: pandas.tseries.frequencies.to_offset(name)),
    "CategoricalDtype": (
        lambda value: (value.categories, value.ordered),
        lambda pandas, *arguments: pandas.CategoricalDtype(*arguments),
    ),
    "ExtensionDtype": (lambda value: (str(value),), lambda pandas, name: pandas.api.types.pandas_dtype(name)),
}
TABLE, VALUE = TableHandler(), ValueHandler()
_PARTS = {
    "pandas.Index": IndexHandler(),
    "pandas.ExtensionArray": ColumnHandler(),
    "pandas.NDFrameIndexerBase": IndexerHandler(),
}
BUILDERS = (TABLE, VALUE, *_PARTS.values())
