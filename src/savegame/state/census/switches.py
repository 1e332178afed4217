"""The *switches* of the process, which a loop may turn for good, as for a last phase in float64.

A *panel* has the switches of one library. Its slots are those that stand otherwise than at the start. Most switches are
read only if the user's code has a word for them, since libraries turn them too, for a `with` block or at an import.

A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import gc
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from savegame.state.census.lenses import Lens, NotRestoredError
from savegame.state.kinds.base import MISSING
from savegame.state.objects import caches
from savegame.state.objects.lineage import class_name, imported
from savegame.store import collector

_NO_FOLDER = "is the folder %s, which the loop had changed to, and which is gone. Make it again"
_ON_PATH = "had a folder with the module %s, which the loop added, and which is not put back. Add it before the loop"
_OF_BACKENDS = (  # in the order in which they are put back: the newer ones refine the older
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32", "cuda.matmul.allow_tf32"),
    *("cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_bf16_reduced_precision_reduction"),
    *("cuda.matmul.allow_fp16_accumulation", "mkldnn.enabled", "mkldnn.deterministic", "opt_einsum.enabled"),
    *("fp32_precision", "cudnn.fp32_precision", "cuda.matmul.fp32_precision", "mkldnn.fp32_precision"),
    *(f"{part}.fp32_precision" for part in ("cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")),
)
_OF_DECIMALS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
# The other settings of these two libraries include programs to run, modules to import and folders to write to.
_OF_PLOTS = ("axes.", "figure.", "font.", "grid.", "image.", "legend.", "lines.", "savefig.dpi", "xtick.", "ytick.")
_TEXTS_OF_JAX = ("jax_default_matmul_precision", "jax_default_prng_impl", "jax_numpy_dtype_promotion")


class Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    words: tuple[str, ...] = ()  # of which the user's code must have one, if there are any


class Panel:
    """`words` are those of the user's code. They grow as the loop imports more of it."""

    def __init__(self, switches: dict[str, Switch], words: Set[str]) -> None:
        self._switches, self._words, self._word_count = switches, words, -1
        self._named: dict[str, Switch] = {}
        self._first = _read(switches)

    def _in_use(self) -> dict[str, Switch]:
        if self._word_count != len(self._words):
            self._word_count, switches = len(self._words), self._switches.items()
            self._named = {name: one for name, one in switches if not one.words or self._words & set(one.words)}
        return self._named

    def turned(self) -> dict[str, Any]:
        return {name: now for name, now in _read(self._in_use()).items() if now != self._first.get(name, now)}

    def put(self, name: str, value: Any) -> None:
        value = self._first.get(name, MISSING) if value is MISSING else value
        switch = self._in_use().get(name)
        if switch is not None and value is not MISSING and _read({name: switch}).get(name, MISSING) != value:
            switch.set(value)


def _read(switches: dict[str, Switch]) -> dict[str, Any]:
    found = {}
    for name, switch in switches.items():
        with suppress(AttributeError, RuntimeError, OSError):  # another release, mixed precisions, or no folder
            found[name] = switch.get()
    return found


def panels(words: Set[str]) -> Iterator[tuple[str, Panel]]:
    """Yield a panel with its label for Python, and for each library that is loaded."""
    yield "process", Panel(_of_python(words), words)
    for module, label, switches_of in _LIBRARIES:
        if (library := sys.modules.get(module)) is not None:
            yield label, Panel(switches_of(library), words)


def of_caches(functions: dict[str, Any]) -> Panel:
    """Return a panel for the counts of hits and misses of these cached functions."""
    pairs = (
        (label, partial(caches.counts_of, one), partial(caches.put_counts, one)) for label, one in functions.items()
    )
    return Panel({label: Switch(get, put) for label, get, put in pairs}, set())


def _attribute(find: Callable[[], Any], path: str, *words: str) -> Switch:
    above, _, name = path.rpartition(".")

    def put(value: Any) -> None:
        setattr(attrgetter(above)(find()) if above else find(), name, value)

    return Switch(lambda: attrgetter(path)(find()), put, words)


def _of_torch(torch: Any) -> dict[str, Switch]:
    def pair(setter: str, getter: str, *, is_always_read: bool = False) -> tuple[str, Switch]:
        words = () if is_always_read else (setter.rpartition(".")[2],)
        return setter, Switch(lambda: attrgetter(getter)(torch)(), lambda now: attrgetter(setter)(torch)(now), words)

    always = ("default_dtype", "float32_matmul_precision", "deterministic_debug_mode")
    attention = (f"{name}_sdp" for name in ("flash", "mem_efficient", "math", "cudnn"))
    pairs = [
        *(pair(f"set_{name}", f"get_{name}", is_always_read=True) for name in always),
        *(pair(f"backends.cuda.enable_{name}", f"backends.cuda.{name}_enabled") for name in attention),
        pair("set_num_threads", "get_num_threads"),
        pair("autograd.set_detect_anomaly", "is_anomaly_enabled"),
        pair("backends.mha.set_fastpath_enabled", "backends.mha.get_fastpath_enabled"),
    ]
    return {
        **dict(pairs),
        **{f"backends.{path}": _attribute(lambda: torch.backends, path, "backends") for path in _OF_BACKENDS},
        "set_default_device": Switch(lambda: _default_device(torch), torch.set_default_device, ("set_default_device",)),
        "set_flush_denormal": Switch(_flushes_denormals, torch.set_flush_denormal, ("set_flush_denormal",)),
        **{
            f"set_printoptions.{name}": _attribute(lambda: torch._tensor_str.PRINT_OPTS, name, "set_printoptions")
            for name in ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")
        },
    }


def _default_device(torch: Any) -> str | None:
    """Return what was set. `torch.get_default_device` may allocate on a GPU, in order to learn its index."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else str(context.device)


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


def _of_numpy(numpy: Any) -> dict[str, Switch]:
    def put(options: dict[str, Any]) -> None:
        np.set_printoptions(**{name: value for name, value in options.items() if name != "override_repr"})

    return {
        "set_printoptions": Switch(np.get_printoptions, put, ("set_printoptions",)),
        "seterr": Switch(np.geterr, lambda handling: np.seterr(**handling), ("seterr",)),
    }


def _of_decimal(decimal: Any) -> dict[str, Switch]:
    def traps() -> list[str]:
        return [signal.__name__ for signal, is_on in decimal.getcontext().traps.items() if is_on]

    def put_traps(names: list[str]) -> None:
        decimal.getcontext().traps = {signal: signal.__name__ in names for signal in decimal.getcontext().traps}

    words = "getcontext", "setcontext"
    found = {name: _attribute(decimal.getcontext, name, *words) for name in _OF_DECIMALS}
    return {**found, "traps": Switch(traps, put_traps, words)}


def _of_jax(jax: Any) -> dict[str, Switch]:
    def switch(name: str) -> Switch:
        return Switch(lambda: getattr(jax.config, name), partial(jax.config.update, name), (name,))

    names = ("jax_enable_x64", "jax_disable_jit", "jax_debug_nans", "jax_threefry_partitionable", *_TEXTS_OF_JAX)
    return {name: switch(name) for name in names}


def _of_matplotlib(matplotlib: Any) -> dict[str, Switch]:
    def switch(name: str) -> Switch:
        return Switch(lambda: _copy(dict.get(settings, name)), partial(settings.__setitem__, name), words)

    settings, words = matplotlib.rcParams, ("rcParams", "rc", "rcdefaults", "style", "set_theme", "set_style")
    return {name: switch(name) for name in dict.keys(settings) if name.startswith(_OF_PLOTS) and name != "figure.hooks"}


def _copy(setting: Any) -> Any:
    return list(setting) if type(setting) is list else setting


def _of_python(words: Set[str]) -> dict[str, Switch]:
    return {
        "working_directory": _working_directory(),
        "sys.path": _import_path(words),
        "warnings.filters": _warning_filters(),
        "recursion_limit": Switch(sys.getrecursionlimit, sys.setrecursionlimit, ("setrecursionlimit",)),
        "gc.enabled": Switch(collector.is_on, collector.turn, ("gc",)),
        "gc.threshold": Switch(gc.get_threshold, lambda counts: gc.set_threshold(*counts), ("set_threshold",)),
    }


def _working_directory() -> Switch:
    """Return a switch that has it relative to the start's, so that a project may move."""
    first = os.sep
    with suppress(OSError):
        first = os.getcwd()

    def put(folder: str) -> None:
        if not os.path.isdir(path := os.path.normpath(os.path.join(first, folder))):
            raise NotRestoredError(_NO_FOLDER % path)
        os.chdir(path)

    return Switch(lambda: os.path.relpath(os.getcwd(), first), put, ("chdir",))


def _import_path(words: Set[str]) -> Switch:
    """Return a switch that has the folders which are new in `sys.path`.

    A checkpoint may not say where code comes from. So it can only add a folder that the program spells, at the end.
    """
    first = set(map(str, sys.path))

    def added() -> list[str]:
        return [
            one for one in dict.fromkeys(map(str, sys.path)) if one not in first and f"-packages{os.sep}" not in one
        ]

    def put(folders: list[str]) -> None:
        script = Path(getattr(sys.modules.get("__main__"), "__file__", "_")).resolve()
        spelled = {os.path.normpath(base / word) for base in (Path.cwd(), *script.parents) for word in (*words, "")}
        sys.path += [one for one in folders if os.path.abspath(one) in spelled and one not in sys.path]
        for name in (one.name for one in pkgutil.iter_modules(folders) if one.name in words):
            if name not in sys.modules and _origin(name) != _origin(name, folders):
                raise NotRestoredError(_ON_PATH % name)

    return Switch(added, put, ("sys",))


def _origin(module: str, folders: list[str] | None = None) -> str | None:
    spec = PathFinder.find_spec(module, folders)
    return spec.origin if spec else None


def _warning_filters() -> Switch:
    """Return a switch that has them as plain values. One for a class that is not loaded yet is left out."""

    def get() -> list[tuple[Any, ...]]:
        return [
            (action, _plain(message), class_name(category), _plain(module), line)
            for action, message, category, module, line in warnings.filters
        ]

    def put(filters: list[tuple[Any, ...]]) -> None:
        known = {class_name(one[2]): one[2] for one in warnings.filters}
        warnings.resetwarnings()
        for action, message, name, module, line in filters:
            if isinstance(category := known.get(name) or imported(name), type) and issubclass(category, Warning):
                warnings.filters.append((action, _pattern(message), category, _pattern(module), line))  # type: ignore[attr-defined]

    return Switch(get, put, ("filterwarnings", "simplefilter", "resetwarnings"))


def _plain(pattern: Any) -> Any:
    return (pattern.pattern, pattern.flags) if isinstance(pattern, re.Pattern) else pattern


def _pattern(plain: Any) -> Any:
    return re.compile(*plain) if type(plain) is tuple else plain


_LIBRARIES: tuple[tuple[str, str, Callable[[Any], dict[str, Switch]]], ...] = (
    ("torch", "torch", _of_torch),
    ("numpy", "numpy", _of_numpy),
    ("decimal", "decimal.context", _of_decimal),
    ("jax", "jax.config", _of_jax),
    ("matplotlib", "matplotlib.rcParams", _of_matplotlib),
)
LENS = Lens(partial(map, Panel.turned), Panel.put)
