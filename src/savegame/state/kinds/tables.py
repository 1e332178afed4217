"""The `DataFrame` and the `Series` of pandas, saved column by column. Their own blocks are partly native."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from savegame.format.graph import Node
from savegame.format.manifest import Gap
from savegame.state.kinds.base import MISSING, Captured, Handler, Kind, Saved, Scope
from savegame.state.objects.lineage import short_name

_OTHER_DTYPE = "has the dtype %s, which is stored as plain objects. Convert it with astype()"


def kind_of(cls: type) -> Kind | None:
    return TABLE if short_name(cls) in ("pandas.DataFrame", "pandas.Series") else None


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


class TableHandler(Handler):
    name = "table"
    builds = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        columns = list(_columns(obj))
        state = {"data": list(map(_saved_values, columns)), "index": _saved_index(obj.index), "attrs": obj.attrs}
        state |= {"name": obj.name} if obj.ndim == 1 else {"columns": _saved_index(obj.columns)}
        pairs = zip(columns, state["data"], strict=True)
        unnamed = (one.dtype for one, saved in pairs if len(saved) == 1 and not isinstance(one.dtype, np.dtype))
        return Captured(state, gaps=[Gap("", _OTHER_DTYPE % dtype) for dtype in unnamed])

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        return _built if "pandas" in sys.modules else None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        table = _built(state)
        if type(table) is not type(obj):
            return table
        obj.__init__(table)
        obj.attrs = table.attrs
        return obj


TABLE = TableHandler()
BUILDERS = (TABLE,)
