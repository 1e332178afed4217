"""Live objects to trees. The trees still point at the live arrays; the snapshot copies those."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from savegame.arrays import is_array, is_immutable, is_tensor, leaf_of, wait_for_devices
from savegame.errors import unsupported
from savegame.format.manifest import META_ITEM, RESERVED_ITEMS, TRAINING_ITEM
from savegame.snapshot.sources import Encoded, Group
from savegame.state import (
    doubts,
    frames,
    generators,
    handlers,
    items,
    outputs,
    overlaps,
    pytrees,
    records,
    sharded,
    training,
)
from savegame.state.handlers.base import RegisteredHandler, Scope
from savegame.state.handlers.optimizers import ParameterNames
from savegame.state.lineage import class_of
from savegame.state.live_encoder import Findings, LiveEncoder, OwnPlace
from savegame.state.schedules import Schedule
from savegame.state.shapes import Shapes
from savegame.state.start import LoopStart
from savegame.state.visits import ID_BITS, Visits


class Capture:
    """One pass over some items."""

    def __init__(
        self,
        start: LoopStart | None = None,
        *,
        starts: bool = False,
        among_ranks: bool = False,
        scope: Scope | None = None,
    ) -> None:
        """With a `start` the capture is one of a run, and with `starts` it is the one that fills that in.

        Without one it is for `load`, which could not give plain objects back, so those are refused.
        """
        self._start = start
        self._scope = (scope or Scope())._replace(starts=starts)
        self.found = Findings(among_ranks, code=start.origins.code if start and not starts else None)

    def items(self, state: Mapping[str, Any], *, paths: Mapping[str, str] | None = None) -> dict[str, Encoded]:
        """`paths` replaces an item's name as the start of the paths in it."""
        wait_for_devices()  # the walk may copy values
        start, state = self._start, dict(state)
        if start is not None:
            start.origins.prune()
        try:
            visits = Visits()
            encoded = self._encode(state, paths or {}, visits)
            overlaps.link(encoded, visits, self.found.own)
            if start is not None:
                self._remember(start, encoded, visits)
                doubts.note(start, encoded, visits, starts=self._scope.starts)
            for name, item in encoded.items() if not self._scope.starts else ():
                (start.shapes[name] if start and name in start.shapes else Shapes([])).mark(item.arrays)
        finally:
            if start is not None:
                start.origins.release()
        if TRAINING_ITEM in encoded and encoded[TRAINING_ITEM].tree is None:
            del encoded[TRAINING_ITEM]
        return encoded

    def _encode(self, state: dict[str, Any], paths: Mapping[str, str], visits: Visits) -> dict[str, Encoded]:
        names, roots = [*state, TRAINING_ITEM], dict[str, Any]()
        for position, (name, value) in enumerate(state.items()):
            # An object that is an item is saved there, and referred to from wherever else it is.
            key = _key_of(items.unwrap(value))
            if key is not None and key not in visits.numbers and name != META_ITEM:
                visits.numbers[key], roots[name] = position << ID_BITS, key
        encoded, referred = {}, {}
        for position, (name, value) in enumerate(state.items()):
            alone = name == META_ITEM  # it is read by itself, and never restored
            encoder = self._encoder(Visits() if alone else visits, names, position, paths.get(name, name), self._scope)
            encoded[name], referred[name] = encoder.item(value, roots.get(name)), encoder.referred
        if self._start is not None and not self._scope.in_env:
            encoded[TRAINING_ITEM] = self._training(self._start, visits, names)
        if self.found.optimizers:
            parameter_names = ParameterNames(self.found.modules)
            for _, optimizer, info in self.found.optimizers:
                info["parameters"] = parameter_names.describe(optimizer)
        for name, others in referred.items():  # ids in another rank's own item mean something else
            if name not in self.found.own and any(other in self.found.own for other in others):
                self.found.own[name] = [OwnPlace(name, trained=True)]
        return encoded

    def _encoder(self, visits: Visits, names: list[str], position: int, path: str, scope: Scope) -> LiveEncoder:
        encoder = LiveEncoder(self.found, visits, names, position, path, scope)
        encoder.takes_objects = self._start is not None and names[position] != META_ITEM
        return encoder

    def _training(self, start: LoopStart, visits: Visits, names: list[str]) -> Encoded:
        scope = training.SCOPE._replace(starts=self._scope.starts)
        encoder = self._encoder(visits, names, len(names) - 1, TRAINING_ITEM, scope)
        encoder.group = Group(TRAINING_ITEM)
        recorder = training.Recorder(encoder, start.baselines, starts=scope.starts)
        bare = {
            id(one.value): one for one in reversed(visits.singles) if not one.scope.private and is_tensor(one.value)
        }
        for visit in reversed(bare.values()):
            tensor, home = visit.value, start.home_of(visit.value, visit.path)
            if tensor.is_leaf and (
                tensor.requires_grad or type(tensor).__name__ == "Parameter" or home in start.baselines
            ):
                recorder.add(visit.path, home, tensor)
        modules = optimizers = 0
        while modules < len(self.found.modules) or optimizers < len(self.found.optimizers):  # attributes add more
            if modules < len(self.found.modules):
                (path, root), modules = self.found.modules[modules], modules + 1
            else:
                (path, root, _), optimizers = self.found.optimizers[optimizers], optimizers + 1
            recorder.add(path, start.home_of(root, path), root)
        recorder.add_strays([(path, optimizer) for path, optimizer, _ in self.found.optimizers])
        if not recorder.finish():
            encoder.result.tree = None
        return encoder.result

    def _remember(self, start: LoopStart, encoded: Mapping[str, Encoded], visits: Visits) -> None:
        start.classes |= visits.classes
        arrays = (array for item in encoded.values() for array in item.arrays)
        start.has_weights = bool(self.found.modules or self.found.optimizers) or any(a.group.health for a in arrays)
        if self._scope.starts:
            start.origins.survey(visits, encoded)
            start.shapes = {name: Shapes(item.arrays) for name, item in encoded.items()}
            start.has_shards = bool(self.found.shards)
            optimizers = {id(optimizer): path for path, optimizer, _ in self.found.optimizers}
            schedules = [Schedule(path, scheduler, optimizers) for path, scheduler in self.found.schedulers]
            start.settings.survey({} if self._scope.in_env else encoded, visits.classes, schedules)
            roots = (one.value for one in visits.singles if one.path in encoded and one.handler is None)
            start.settings.watch([*(optimizer for _, optimizer, _ in self.found.optimizers), *roots])
        else:
            for name, item in encoded.items():
                item.firsts = start.settings.firsts.get(name)
            start.origins.record(visits, encoded)
            start.origins.record_rebound_buffers(self.found.modules, encoded)
            start.is_now = False

    def check_separate(self) -> None:
        for name in self.found.shards.keys() & self.found.own.keys():
            raise unsupported(
                name,
                f"holds sharded tensors, which belong to all ranks, and {self.found.own[name][0].path}, which each "
                "rank has for itself. Make them separate items, and leave the sharded one without per_rank().",
            )


def survey(state: Mapping[str, Any], *, paths: Mapping[str, str] | None = None) -> LoopStart:
    """Take the objects of `state`, as they are now, as the start."""
    start = LoopStart()
    Capture(start, starts=True, among_ranks=True).items(state, paths=paths)
    return start


def _key_of(value: Any) -> Any:
    """Under which the encoder knows a mutable object. None for an array, whose bytes each item has for itself."""
    if is_array(value) or sharded.is_sharded(value):
        return None
    handler = handlers.handler_of(value)
    return id(value) if handler is None else handler.identity(value)


def _is_immutable(value: Any) -> bool:
    """Of JAX's values, and of the registered ones that can only be built."""
    cls = class_of(value)
    if is_immutable(value) or (pytrees.is_value(cls) and pytrees.has_arrays(value)):
        return True
    handler = handlers.handler_of(value)
    if isinstance(handler, RegisteredHandler):
        return handler.builds and not records.is_pure_python(cls)
    return handler is not None and handler.immutable


def check_in_place(value: Any, path: str) -> None:
    """Refuse an item that a restore could only replace, since the script would not see the new one."""
    value = items.unwrap(value)
    if _is_immutable(value):
        raise unsupported(
            path,
            f"a bare {'JAX array' if is_immutable(value) else type(value).__name__} is immutable, so it cannot be "
            'restored in place. Keep it in a dict that the loop reads and assigns, as in `loop = {"x": x}` and '
            '`loop["x"] = update(loop["x"])`, and give that dict. Or let savegame.resumable() find it.',
        )
    if frames.function_of(value, is_unlikely=True):
        raise unsupported(
            path,
            "locals() is only a copy of a function's variables, so a restore would not reach them. Name them, as in "
            'savegame.attrs(locals(), "obs", "total"). Or let savegame.resumable() find them.',
        )
    if is_array(value):
        if not leaf_of(value).writable():
            raise unsupported(path, "this array is read-only or broadcast, so it cannot be restored. Copy it.")
    elif isinstance(value, tuple):
        for index, inner in enumerate(value):
            check_in_place(inner, f"{path}.{index}")
    elif not (
        isinstance(value, dict | list | deque | set | bytearray)
        or sharded.is_sharded(value)
        or handlers.handler_of(value)
        or generators.kind_of(value)
        or outputs.hides_state(value)  # a gap, whose reason says what to do
        or records.record_kind(type(value)) in ("object", "namespace")
        or (outputs.is_plain_object(value) and not outputs.stays_live(value) and not records.record_kind(type(value)))
    ):
        raise unsupported(
            path,
            f"a bare {type(value).__name__} cannot be restored in place. Keep it in a dict or a dataclass, or "
            'name it with savegame.attrs(obj, "name") or savegame.attrs(globals(), "name").',
        )


def check_items(state: Any) -> None:
    """Refuse a `state` that a Checkpointer could not restore."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) and name for name in state):
        raise TypeError('state must be a dict from names to items, such as {"policy": policy}')
    for name, value in state.items():
        if name in RESERVED_ITEMS:
            raise ValueError(f"the item name {name!r} is reserved")
        check_in_place(value, name)


def are_same_items(state: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    def objects(found: Mapping[str, Any]) -> dict[str, int]:
        unwrapped = ((name, items.unwrap(value)) for name, value in found.items())
        return {name: id(value.target if isinstance(value, items.Attrs) else value) for name, value in unwrapped}

    return objects(state) == objects(other)
