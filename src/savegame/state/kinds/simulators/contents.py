"""Takes stock of what an env holds, without saving it. A replay has to arrive at the same."""

from __future__ import annotations

import collections
import enum
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from savegame.arrays import is_array, leaf_of
from savegame.state.kinds import outputs
from savegame.state.kinds.envs import layers, physics
from savegame.state.kinds.simulators import tape
from savegame.state.objects import generators, native_code, records
from savegame.state.objects.lineage import class_name, inherits, lineage, module_of

Path = tuple[Any, ...]  # the attributes, keys and indexes that lead from the env to a value

_SCALARS = (type(None), bool, int, float, str, bytes, np.number, np.bool_)
_SEQUENCES = (list, tuple, collections.deque)
_SPACES = frozenset(("gymnasium.Space", "gym.Space"))
# The objects of these modules only mirror native ones, or describe a file format.
_NOT_ENTERED = ("Box2D.", "pymunk.", "dm_control.mjcf.schema.")


def _box2d_bodies(world: Any) -> Any:
    bodies = [(*one.position, one.angle, *one.linearVelocity, one.angularVelocity, one.mass) for one in world.bodies]
    return tuple(world.gravity), bodies


def _pymunk_bodies(space: Any) -> Any:
    bodies = ((*one.position, one.angle, *one.velocity, one.angular_velocity, *one.force) for one in space.bodies)
    return tuple(space.gravity), sorted(bodies)


def _bullet_bodies(client: int) -> Any:
    bullet, found = sys.modules["pybullet"], []
    for index in range(bullet.getNumBodies(client)) if client >= 0 and bullet.isConnected(client) else ():
        body = bullet.getBodyUniqueId(index, client)
        joints = [bullet.getJointState(body, one, client)[:2] for one in range(bullet.getNumJoints(body, client))]
        found.append((bullet.getBasePositionAndOrientation(body, client), bullet.getBaseVelocity(body, client), joints))
    return found


# What can be read of a native world. It is too little to restore one, and enough to see that a body was moved.
_READERS: dict[str, Callable[[Any], Any]] = {
    "Box2D.b2World": _box2d_bodies,
    "pymunk.Space": _pymunk_bodies,
    "pybullet_utils.BulletClient": lambda client: _bullet_bodies(vars(client)["_client"]),
    "mujoco.MjData": lambda data: (data.qpos, data.qvel),
    "mujoco.MjModel": physics.capture_model,
}


def is_space(value: Any) -> bool:
    return not _SPACES.isdisjoint(lineage(type(value)))


def generator_in(value: Any) -> Any:
    """Return a generator, or None for another value. For a subclass, as Gym has one, return what it draws from."""
    if generators.kind_of(value):
        return value
    return value.bit_generator if issubclass(type(value), np.random.Generator) else None


class EnvContents:
    """What lies below an env's attributes, apart from those that are `ignored`.

    Attributes:
        digests: A number for each attribute. Addresses, code and outputs have no part in it.
        generators: By path. Those of spaces are not among them, since the script draws from those.
        spaces: By path.
        shared: The `id` of each object that was met more than once.
        classes: Of all the objects.
    """

    def __init__(self, env: Any, ignored: Collection[str]) -> None:
        self.digests: dict[str, int] = {}
        self.generators: dict[Path, Any] = {}
        self.spaces: dict[Path, Any] = {}
        self.shared: set[int] = set()
        self.classes: dict[int, type] = {id(type(env)): type(env)}
        self._met, self._addresses = {id(env): env}, native_code.Addresses()
        fields = {name: one for name, one in records.fields_of(env).items() if name not in ignored}
        for name in sorted(fields, key=lambda name: (generator_in(fields[name]) is None, name)):
            described = self._describe((name,), fields[name])
            if described != b"N" and not is_space(fields[name]):  # a space may be made at its first use
                self.digests[name] = xxhash.xxh32_intdigest(described)
        if self._has_bare_bullet_client():
            clients = sorted({0, *(one for one in fields.values() if type(one) is int and 0 <= one < 1024)})
            self.digests["pybullet"] = xxhash.xxh32_intdigest(tape.encode(list(map(_bullet_bodies, clients))))
        self._met.clear()

    def _has_bare_bullet_client(self) -> bool:
        """Return True if the env's client is a number. Any of its small ints may then be that."""
        classes = self.classes.values()
        if "pybullet" not in sys.modules or any("pybullet_utils.BulletClient" in lineage(cls) for cls in classes):
            return False
        return any("pybullet" in native_code.used_by(cls).natives for cls in classes)

    def _describe(self, top: Path, value: Any) -> bytes:
        parts, waiting = [], collections.deque([(top, value)])
        while waiting:
            path, value = waiting.popleft()
            own, below = self._visit(path, value)
            parts.append(tape.encode(own, tape.likeness_or_none))
            for key, inner in below:
                if inner is not None and not self._stays_live(inner):
                    parts.append(tape.encode(self._plain(key)))
                    waiting.append(((*path, key), inner))
        return b"".join(parts)

    def _stays_live(self, value: Any) -> bool:
        if type(value) in _SCALARS:
            return False
        self.classes[id(type(value))] = type(value)
        return outputs.stays_live(value)

    def _plain(self, value: Any) -> Any:
        return value if type(value) in _SCALARS and value not in self._addresses else None

    def _visit(self, path: Path, value: Any) -> tuple[Any, Iterable[tuple[Any, Any]]]:
        """Return what describes the value itself, and what it holds by key."""
        cls = type(value)
        if inherits(cls, [enum.Enum]):
            return value.name, ()
        if issubclass(cls, _SCALARS):
            return (None if value in self._addresses else value), ()
        if self._stays_live(value):
            return None, ()
        if cls is not tuple and id(value) in self._met:
            self.shared.add(id(value))
            return "again", ()
        self._met[id(value)] = value
        if (generator := generator_in(value)) is not None:
            self.generators[path] = generator
            return "unused" if _is_unused(generator) else generators.state_of(generator), ()
        if reader := next((_READERS[name] for name in lineage(cls) if name in _READERS), None):
            return reader(value), ()
        if issubclass(cls, np.ndarray):
            return value.shape, enumerate(value.flat) if value.dtype.hasobject else [("", _digest(np.asarray(value)))]
        if is_array(value):
            return _digest(value), ()
        return class_name(cls), self._held_by(path, value)

    def _held_by(self, path: Path, value: Any) -> Iterable[tuple[Any, Any]]:
        cls = type(value)
        if f"{module_of(cls)}.".startswith(_NOT_ENTERED):
            return ()
        if issubclass(cls, dict):
            return list(dict.items(value))
        if base := next((base for base in _SEQUENCES if issubclass(cls, base)), None):
            return list(enumerate(base.__iter__(value)))
        if cls is set or cls is frozenset:
            return list(enumerate(sorted(repr(self._plain(one)) for one in value)))
        omitted = layers.not_state(cls)
        if is_space(value):
            self.spaces[path], omitted = value, frozenset(["_np_random"])
        return [(name, one) for name, one in records.fields_of(value).items() if name not in omitted]


def _is_unused(generator: Any) -> bool:
    """Return True if nothing has drawn from it. Its seed has then had no effect yet, and a replay brings that along."""
    bits = getattr(generator, "bit_generator", None)
    if type(bits) is not np.random.PCG64 or type(seeds := bits._seed_seq) is not np.random.SeedSequence:  # type: ignore[attr-defined]
        return False
    return not seeds.n_children_spawned and bits.state == np.random.PCG64(seeds).state


def _digest(array: Any) -> bytes | None:
    with suppress(TypeError):  # it cannot be stored
        return xxhash.xxh3_64_digest(leaf_of(array).tobytes().data)
    return None


def follow(env: Any, path: Path) -> Any:
    """Return the value at the end of a path, or None."""
    for key in path:
        if isinstance(env, dict):
            env = dict.get(env, key)
        elif isinstance(env, _SEQUENCES):
            env = env[key] if type(key) is int and key < len(env) else None
        else:
            env = records.dict_of(env).get(key)
    return env
