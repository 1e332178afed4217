"""The variables of `os.environ` that the user's code has set. Libraries keep ports, paths and tokens there too."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from savegame.state.census.lenses import Lens
from savegame.state.kinds.base import MISSING
from savegame.state.objects import territory

_before: dict[str, str | None] = {}  # the value that each had before the user's code first set it


def _note(name: Any) -> None:
    frames = territory.frames_from(sys._getframe(2))
    writer = next(frame for frame in frames if frame.f_globals.get("__name__") != "collections.abc")
    if type(name) is str and territory.owner_of(writer.f_globals) is territory.Owner.USER:
        _before.setdefault(name, os.environ.get(name))


class _Noting(os._Environ):  # type: ignore[type-arg]
    def __setitem__(self, name: Any, value: Any) -> None:
        _note(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: Any) -> None:
        _note(name)
        super().__delitem__(name)


def watched() -> Any:
    """Return `os.environ`, which from now on notes who writes to it."""
    if type(os.environ) is os._Environ:
        os.environ.__class__ = _Noting
    return os.environ


def _read(environ: Any) -> dict[str, str | None]:
    return {name: environ.get(name) for name in list(_before)}


def _put(environ: Any, name: str, value: Any) -> None:
    before = _before.setdefault(name, environ.get(name))
    if (value := before if value is MISSING else value) is None:
        environ.pop(name, None)
    else:
        environ[name] = value


LENS = Lens(functools.partial(map, _read), _put)
