"""Gives a skipped vector env of another size the saved one's normalisers, without which the weights are of no use.

Where each env has its own, the new envs take those of the saved ones in turn.
"""

from __future__ import annotations

import copy
import numbers
import re
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from savegame.arrays import is_array, is_tensor
from savegame.children.inside import Failure
from savegame.errors import CorruptCheckpointError, StateMismatchError
from savegame.format.graph import Node
from savegame.saved.source import Source
from savegame.state.capturing.capture import Capture
from savegame.state.kinds.base import has_state_dict
from savegame.state.kinds.envs import layers, workers
from savegame.state.kinds.envs.pools import Pool
from savegame.state.objects import records
from savegame.state.restoring.restore import load

_COUNT = re.compile(r"\((\d+) envs")  # in a layout
Layers = dict[str, dict[str, Any]]  # the saved attributes of each layer, by its name


def carry_over(source: Source, capture: Capture, skips: Callable[[str], bool]) -> Iterator[tuple[str, str, str]]:
    """Do that for the captured envs whose paths it `skips`. Yields each one's path, and its saved and live size."""
    found = [(capture.graph.path(node), met) for node, met in capture.contexts.objects.items()]
    for path, met in found:
        now = met.handler.name == "env" and skips(path) and _COUNT.search(layers.describe(layers.chain(met.value)))
        if not now:
            continue
        try:
            node = source.find(path)
            then = node and node.kind == "env" and _COUNT.search(str(node.info.get("layout")))
            if node and then and then[1] != now[1]:
                _put_vector(source, node, met.value, (int(then[1]), int(now[1])))
                yield path, f"{then[1]} envs", f"{now[1]} envs, with any saved normalisers"
        except CorruptCheckpointError:  # that may be why it is skipped
            continue


def _put_vector(source: Source, node: Node, env: Any, sizes: tuple[int, int]) -> None:
    _put_layers(env, _read(source, node), sizes)
    name, core = next(iter(layers.chain(env).items()))
    fields = dict(dict(node.entries() or ()).get(name, node).entries() or ())
    inner = fields.get("envs") or fields.get("$workers")
    if inner is None or not (saved := [_read(source, one) for _, one in inner.entries() or ()]):
        return
    requests = [(saved[index % len(saved)], sizes) for index in range(sizes[1])]
    if workers.has_pool(core):
        for reply in Pool(core).call(f"{__name__}:put_in_worker", requests):
            if isinstance(reply, Failure):
                raise StateMismatchError(f"{name} {reply.why}.")
    elif layers.holds_envs(core):
        for one, request in zip(core.envs, requests, strict=True):
            _put_layers(one, *request)


def put_in_worker(frame: FrameType, request: tuple[Layers, tuple[int, int]]) -> None:
    _put_layers(frame.f_locals["env"], *request)


def _read(source: Source, env: Node) -> Layers:
    """Read the attributes of each layer as plain dicts, but for the envs inside it."""
    env = source.enter(env)
    source, found = source.of(env), {}
    for name, layer in env.entries() or ():
        fields = {key: one for key, one in layer.entries() or () if key not in ("envs", "$workers")}
        found[name] = dict(zip(fields, map(_plain, load(source, list(fields.values()))), strict=True))
    return found


def _plain(value: Any, depth: int = 4) -> Any:
    """Keep what a normaliser is made of, in a form that a worker can be sent."""
    if is_array(value) or isinstance(value, numbers.Number):
        return value
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif not isinstance(value, dict):
        value = getattr(value, "__dict__", {})
    return {key: _plain(one, depth - 1) for key, one in value.items() if depth and isinstance(key, str | int)}


def _put_layers(env: Any, saved: Layers, sizes: tuple[int, int]) -> None:
    for name, layer in layers.chain(env).items():
        for key, live in layers.statistics(layer).items():
            if key in saved.get(name, ()):
                records.set_field(layer, key, _merged(live, saved[name][key], sizes))


def _merged(live: Any, saved: Any, sizes: tuple[int, int]) -> Any:
    """Return the live value with the saved numbers in it. What has an entry for each env stays as it is."""
    if is_array(live) or isinstance(live, numbers.Number):
        is_size = type(live) is type(saved) is int and (saved, live) == sizes
        if is_size or isinstance(saved, dict) or getattr(saved, "shape", ()) != getattr(live, "shape", ()):
            return live
        return saved.to(live.device, copy=True) if is_tensor(live) and is_tensor(saved) else copy.copy(saved)
    if not isinstance(saved, dict) or not saved:
        return live
    if has_state_dict(live):
        live.load_state_dict(_merged(dict(live.state_dict()), saved, sizes))
    elif type(live) in (list, tuple):
        return type(live)(_merged(one, saved[index % len(saved)], sizes) for index, one in enumerate(live))
    elif isinstance(live, dict):
        live.update({key: _merged(live[key], saved[key], sizes) for key in live.keys() & saved.keys()})
    elif records.is_pure_python(type(live)):
        for key, one in records.fields_of(live).items():
            records.set_field(live, key, _merged(one, saved.get(key, {}), sizes))
    return live
