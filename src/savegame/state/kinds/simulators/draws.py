"""Follows the generators that an env draws from. The script may draw from them too, between the env's calls."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from savegame.state.kinds.simulators import contents, tape
from savegame.state.kinds.simulators.contents import Path
from savegame.state.objects import generators, records

_GLOBAL: dict[Path, Any] = {("$random",): random._inst, ("$numpy",): np.random.mtrand._rand}  # type: ignore[attr-defined]
_OWN: Path = ("_np_random",)  # Gymnasium makes it at its first use
_USUAL = (np.random.Generator, np.random.RandomState, random.Random)

Position = tuple[str | None, Any]  # a generator's kind, and its state as a plain value that `==` compares


def _position(generator: Any) -> Position | None:
    """Return a generator's kind and state. This runs twice for each call, so the usual kinds take the shortest way."""
    cls = type(generator)
    if cls is np.random.Generator and type(bits := generator.bit_generator) is np.random.PCG64:
        return "Generator/PCG64", bits.state
    if cls is random.Random:
        return "python", generator.getstate()
    kind = generators.kind_of(generator)
    if kind == "RandomState/MT19937":
        name, key, *rest = generator.get_state()
        return kind, (name, key.tobytes(), *rest)
    return (kind, tape.encode(generators.state_of(generator))) if kind else None


def _moved(generator: Any, position: Position) -> Any:
    """Put a generator at a position, and return it. If it is of another kind, return a new one."""
    kind, state = position
    fits = generators.kind_of(generator) == kind
    if kind == "Generator/PCG64":
        generator = generator if fits else np.random.default_rng(0)
        generator.bit_generator.state = state
    elif kind == "python":
        generator = generator if fits else random.Random(0)
        generator.setstate(state)
    elif kind == "RandomState/MT19937":
        generator = generator if fits else np.random.RandomState(0)
        generators.checked({"state": {"pos": state[2]}})
        generator.set_state((state[0], np.frombuffer(state[1], np.uint32), *state[2:]))
    elif fits:
        generators.set_state(generator, tape.decode(state))
    else:
        generator = generators.build(str(kind), tape.decode(state))
    return generator


class Draws:
    """Tells where the generators have to be before a call, if the earlier calls do not leave them there."""

    def __init__(self, paths: Iterable[Path], *, with_globals: bool) -> None:
        plain = (path for path in paths if all(type(key) in (str, int) for key in path))
        self._paths = list(dict.fromkeys([*plain, _OWN, *(_GLOBAL if with_globals else ())]))
        self._left: dict[Path, Position | None] = {}  # where the last call that drew from each left it

    def forget(self, env: Any, *, looks_for_new: bool) -> None:
        """Begin an episode, whose notes do not depend on those of earlier ones."""
        self._left = {}
        if looks_for_new:
            new = ((name,) for name, value in vars(env).items() if contents.generator_in(value) is not None)
            self._paths += [path for path in new if path not in self._paths]

    def look(self, env: Any) -> list[Position | None]:
        return [_position(_find(env, path)) for path in self._paths]

    def notes(self, env: Any, before: list[Position | None]) -> dict[Path, Position]:
        """Return the earlier positions of the generators that a call drew from and that something else had moved."""
        found = {}
        for path, then in zip(self._paths, before, strict=True):
            now = _position(generator := _find(env, path))
            if now == then:
                continue
            if then is None and path == _OWN and now and now[0] == "Generator/PCG64":
                then = _position(np.random.default_rng(generator.bit_generator._seed_seq))
            if then is not None and then != self._left.get(path):
                found[path] = then
            self._left[path] = now
        return found

    def of_own(self, env: Any) -> dict[Path, Position] | None:
        """Return the position of an env's only generator, if it has moved since the last time.

        For such an env, this takes the place of `look` and `notes`.
        """
        position = _position(env.__dict__.get("_np_random"))
        if position is None or position == self._left.get(_OWN):
            return None
        self._left[_OWN] = position
        return {_OWN: position}

    def put(self, env: Any, notes: dict[Path, Position]) -> None:
        for path, position in notes.items():
            generator = _find(env, path)
            if (moved := _moved(generator, position)) is not generator and len(path) == 1:
                records.set_field(env, path[0], moved)

    def put_back(self, env: Any) -> None:
        """Undo what others have drawn since the last call."""
        self.put(env, {path: position for path, position in self._left.items() if position})


def _find(env: Any, path: Path) -> Any:
    value = contents.follow(env, path) if len(path) > 1 else _GLOBAL.get(path) or vars(env).get(path[0])
    return value if value is None or type(value) in _USUAL else contents.generator_in(value)
