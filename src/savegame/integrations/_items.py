"""Items that several adapters need for a framework's objects."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from savegame.state.items import Attrs, is_configuration


class Fields(Attrs):
    """The attributes that `wanted(name, value)` picks. Unlike named ones, they may appear as training goes on."""

    def __init__(self, target: Any, wanted: Callable[[str, Any], bool]) -> None:
        super().__init__(target, ())
        self._wanted = wanted

    def read(self, path: str) -> dict[str, Any]:
        return {name: value for name, value in vars(self.target).items() if self._wanted(name, value)}


def those_of(target: Any, names: Collection[str]) -> Fields:
    """Those of the named attributes that exist."""
    return Fields(target, lambda name, value: name in names)


def all_but(target: Any, names: Collection[str]) -> Fields:
    return Fields(target, lambda name, value: name not in names and not is_configuration(value))


def numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    """Items called `name`, `name_2`, `name_3` and so on."""
    return {name if number == 1 else f"{name}_{number}": value for number, value in enumerate(values, 1)}


class Adjusted:
    """The plain numbers among an object's attributes that have changed since this was made.

    That finds the counters of a subclass that we know nothing of, and leaves settings to the script.
    """

    def __init__(self, target: Any, ignored: Collection[str] = ()) -> None:
        self._attributes, self._ignored = vars(target), ignored
        self._first = self._numbers()

    def _numbers(self) -> dict[str, Any]:
        found = self._attributes.items()
        return {name: value for name, value in found if isinstance(value, numbers.Real) and name not in self._ignored}

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self._numbers().items() if value != self._first.get(name)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._attributes.update(state)


class Written:
    """A Ring's `written` for a buffer that only keeps a cursor.

    `measure()` gives the cursor, the capacity and a separate count of writes. When the cursor has not moved by just
    that count, as after a reset or a restore, a whole lap is added, so that every row counts as changed.
    """

    def __init__(self, measure: Callable[[], tuple[int, int, int]]) -> None:
        self._measure = measure
        self._rows = 0
        self._count: int | None = None

    def __call__(self) -> int:
        cursor, capacity, count = map(int, self._measure())
        moved = (cursor - self._rows) % capacity
        self._rows += moved if self._count in (None, count - moved) else moved + capacity
        self._count = count
        return self._rows

    def distrust(self) -> None:
        self._count = -sys.maxsize


_FRESH_PAGES_FROM_BYTES = 64 << 20  # the allocator takes blocks of this size from the system, so they are zero


def clear_unwritten(rows: Any, length: int) -> None:
    """Zero what `torch.empty` left in a buffer's arrays from row `length` on. Zeros cost nothing to save."""
    torch = sys.modules["torch"]
    for array in [rows] if torch.is_tensor(rows) else rows.values(True, True):
        if torch.is_tensor(array) and not (array.is_cpu and array.nbytes >= _FRESH_PAGES_FROM_BYTES):
            with torch.inference_mode(array.is_inference()):
                array[length:].zero_()


_TAG = "__tensordict__"


def pack(value: Any) -> Any:
    """The same tree with plain dicts for its TensorDicts, of any class and content. `unpack` builds new ones."""
    tensordict = sys.modules["tensordict"]
    if isinstance(value, tensordict.MemoryMappedTensor):
        return value.as_subclass(sys.modules["torch"].Tensor)
    if isinstance(value, tensordict.NonTensorData | tensordict.NonTensorStack):
        data = value.data if isinstance(value, tensordict.NonTensorData) else value.tolist()
        return {_TAG: {"batch_size": list(value.batch_size), "class": type(value).__name__}, "data": data}
    if isinstance(value, tensordict.TensorDictBase):
        names = list(value.names) if any(value.names) else None
        about = {"batch_size": list(value.batch_size), "device": value.device, "names": names}
        return {_TAG: about, **{key: pack(inner) for key, inner in value.items()}}
    return _mapped(pack, value)


def unpack(value: Any) -> Any:
    tensordict = sys.modules["tensordict"]
    if type(value) is not dict or _TAG not in value:
        return _mapped(unpack, value)
    about = value[_TAG]
    if about.get("class") == "NonTensorData":
        return tensordict.NonTensorData(value["data"], batch_size=about["batch_size"])
    if about.get("class") == "NonTensorStack":
        return tensordict.NonTensorStack.from_list(value["data"])
    entries = {key: unpack(inner) for key, inner in value.items() if key != _TAG}
    # The tensors are on their saved device if this machine has it.
    device = about["device"] and next((one.device for one in entries.values() if one.device), "cpu")
    return tensordict.TensorDict(entries, batch_size=about["batch_size"], device=device, names=about["names"])


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: function(inner) for key, inner in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
