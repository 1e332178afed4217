"""The classes whose objects stay as the script makes them: code, and outputs, which only show or log a run."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import threading
import types
import weakref
from typing import Any

from savegame.state.items import is_routine_class
from savegame.state.objects import records, territory
from savegame.state.objects.lineage import (
    bases,
    class_name,
    inherits,
    lineage,
    member,
    module_of,
    package,
    per_class,
    short_name,
)

# They show, log or coordinate a run, and the script sets them up at every start.
_OUTPUTS = {
    *("pygame.Surface", "pygame.Clock", "pygame.Font", "pygame.Window", "matplotlib.Artist", "logging.Filterer"),
    *("gymnasium.MujocoRenderer", "gymnasium.BaseRender", "gymnasium.EnvSpec", "gymnasium.VideoRecorder"),
    *("mujoco.Renderer", "mujoco.MjvCamera", "mujoco.MjvOption", "mujoco.MjvScene", "mujoco.MjrContext"),
    *("mujoco.Handle", "mujoco.MjSpec", "_thread.lock", "_thread.RLock", "re.Pattern", "logging.LoggerAdapter"),
    *("torch.SummaryWriter", "torch.RemovableHandle", "torch.ProcessGroup", "torch.DeviceMesh", "torch.Stream"),
    *("torch.CUDAGraph", "torch.Event", "stable_baselines3.Logger", "argparse.ArgumentParser", "weakref.ReferenceType"),
    *("_csv.writer", "csv.DictWriter", "dm_control.Contexts", "multiprocessing.SemLock", "contextlib.nullcontext"),
    # These only describe a model or its numbers.
    *("torch.Graph", "torch.qscheme", "torch.memory_format", "torch.layout", "torch.finfo", "torch.iinfo"),
    "inspect.Signature",  # each of torchmetrics' metrics has one
    *("dm_control.ContextBase", "dm_control.MjrContext", "dm_control.BaseRenderExecutor", "mujoco.GLContext"),
    *("datetime.tzinfo", "_struct.Struct", "types.GenericAlias", "types.UnionType", "typing._Final", "builtins.code"),
    *("typing.TypeVar", "__future__._Feature", "builtins.NotImplementedType", "os._Environ", "ctypes.CDLL"),
    *("_multiprocessing.SemLock", "multiprocessing.BaseContext"),
    *("mjlab.TorchArray", "mjlab.WarpBridge"),  # these two only show Warp's arrays
}
# These describe a computation of JAX. They count as code, so it is noticed when training puts another in their place.
_DESCRIPTIONS = {
    *("jax.BaseMesh", "jax.P", "jax.PartitionSpec", "jaxlib.Sharding", "jaxlib.Device", "jax.ShapeDtypeStruct"),
    *("jaxlib.PyTreeDef", "jax.Stage", "flax.GraphDef", "flax.JitWrapped"),
    *("jax.ufunc", "jax.custom_jvp", "jax.custom_vjp"),  # as `jnp.add` and `jax.nn.relu` are
}
# The attributes that a framework sets anew at each start, such as those by which its callback reaches the run.
_WIRING = {
    "stable_baselines3.BaseCallback": frozenset(("model", "locals", "globals", "parent")),
    "omegaconf.Metadata": frozenset(["resolver_cache"]),  # which has the time of this start under Hydra
}
# Attributes that a mere look changes. OmegaConf fills one, and TorchRL empties its own by the other.
CACHES = ("_flags_cache", "_mutation_revision_value")
_OUR_DATA = (
    "savegame.Record",
    "savegame.Batches",
    "savegame.LoaderIterator",
    "savegame.Missing",
    "savegame.InnerLoop",
    "savegame.OwnBuffers",
)
# Plain Python to look at, but the position that matters is in a generator or in other processes.
_HIDDEN = {"torch.DataLoader", "torch._BaseDataLoaderIter"}


_with_own_runs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by `id`


def give_own_run(learner: Any) -> None:
    """Say that a run of its own saves this object, so that it stays live, like code, where an env holds it."""
    _with_own_runs[id(learner)] = learner


def may_have_own_run(cls: type) -> bool:
    return any(type(learner) is cls for learner in _with_own_runs.values()) if _with_own_runs else False


def has_own_run(value: Any) -> bool:
    return id(value) in _with_own_runs


def stays_live(value: Any) -> bool:
    """Return True if the script sets this up at every start."""
    if is_file_class(type(value)):
        return is_open_for_writing(value)
    return is_code_class(type(value)) or is_output_class(type(value))


def is_code(value: Any) -> bool:
    return is_code_class(type(value))


def is_method(value: Any) -> bool:
    """Return True if it is bound to an object that may have state, as `rng.random` is."""
    if type(value) is types.BuiltinMethodType:
        return value.__self__ is not None and not stays_live(value.__self__)
    return type(value) is types.MethodType


@per_class
def is_file_class(cls: type) -> bool:
    return "_io._IOBase" in lineage(cls) and not inherits(cls, (io.StringIO, io.BytesIO))


def is_open_for_writing(file: Any) -> bool:
    """Return True for a file that is only added to. One that can be read too must be at its end.

    A temporary file without a name is no log, unless it takes the process's own output.
    """
    try:
        if file.closed or not file.readable():
            return not file.closed
        status = os.fstat(file.fileno())
        if not status.st_nlink and not any(os.path.samestat(status, os.fstat(one)) for one in (1, 2)):
            return False
        return bool(file.writable() and file.tell() >= status.st_size)
    except Exception:  # such as one that was detached, or that no constructor has set up
        return False


@per_class
def is_code_class(cls: type) -> bool:
    """Return True for a class whose objects are code, and hold no state.

    A native object that can be called may hold anything, unless it is the platform's, as a ufunc is. One that can be
    closed, such as a connection to SQLite, holds something even then.
    """
    callers = [base for base in bases(cls) if "__call__" in records.members_of(base)]
    owner = territory.owner_of_module(module_of(callers[-1])) if callers else None
    is_native_callable = owner is territory.Owner.PLATFORM and not records.is_pure_python(cls)
    is_native_callable = is_native_callable and member(cls, "close") is None
    return not inherits(cls, weakref.ProxyTypes) and (
        is_routine_class(cls) or is_native_callable or is_description(cls)
    )


@per_class
def is_description(cls: type) -> bool:
    is_linen = any(module_of(base) == "flax.linen.module" for base in bases(cls))  # whose weights are elsewhere
    is_accessor = re.fullmatch(r"mujoco\.\w*Views", short_name(cls)) is not None  # as `data.body("goal")` is
    return is_linen or is_accessor or not _DESCRIPTIONS.isdisjoint(lineage(cls))


@per_class
def is_output_class(cls: type) -> bool:
    if package(cls) == "savegame":
        return lineage(cls).isdisjoint(_OUR_DATA)
    if cls is object or cls is threading.Event:  # a bare object is a marker, and an event has a flag to save
        return cls is object
    if package(cls) == "warp":
        return is_of_runtime(cls)
    names_part_of_a_model = re.fullmatch(r"mujoco\.Mjs[A-Z]\w*", short_name(cls)) is not None
    is_listed = not _OUTPUTS.isdisjoint(lineage(cls)) or not territory.OUTPUT_PACKAGES.isdisjoint(
        map(package, bases(cls))
    )
    return is_listed or names_part_of_a_model or inherits(cls, weakref.ProxyTypes)


@per_class
def is_of_runtime(cls: type) -> bool:
    """Return True for all of Warp's classes, apart from its arrays, vectors and structs."""
    data = "warp.Array", "warp.array", "_ctypes.Array", "warp.StructInstance"
    return package(cls) == "warp" and lineage(cls).isdisjoint(data)


@per_class
def wiring_of(cls: type) -> frozenset[str]:
    return frozenset().union(*(_WIRING[name] for name in lineage(cls) & _WIRING.keys()))


def name_of(value: Any) -> str:
    """Return a name that tells a value which stays live from its like across processes, as far as names can."""
    if issubclass(type(value), type):
        return class_name(value)
    if type(value) is types.ModuleType:
        return f"{records.dict_of(value).get('__name__')}:".replace("__mp_main__", "__main__")
    if type(value) is types.GenericAlias:  # `list[int]` gives the name of `list`
        return f"types:{value!r}"
    with contextlib.suppress(Exception):  # a class of its own may answer anything
        if is_code(value) and isinstance(value.__qualname__, str):
            return f"{getattr(value, '__module__', None)}:{value.__qualname__}".replace("__mp_main__", "__main__")
    return class_name(type(value))


def is_same_code(one: Any, other: Any) -> bool:
    """Return True if two values of one process are the same code.

    Names do not tell: lambdas, closures and partials share theirs with others that act differently.
    """
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is types.FunctionType:
        return one.__code__ is other.__code__ and is_same_code(_bound_to(one), _bound_to(other))
    if type(one) is functools.partial:
        return is_same_code(*((f.func, f.args, *f.keywords.items()) for f in (one, other)))
    if type(one) is tuple:
        return len(one) == len(other) and all(map(is_same_code, one, other))
    if type(one) in (int, float, str, bytes):
        return bool(one == other)
    if is_code(one) and "__wrapped__" in records.dict_of(one):  # such as a jitted function
        return is_same_code(one.__wrapped__, getattr(other, "__wrapped__", None))
    if is_description(type(one)):
        return _is_same_description(one, other)
    is_nameless = name_of(one) == class_name(type(one))  # such as an `itemgetter`
    return is_code(one) and name_of(one) == name_of(other) and (not is_nameless or repr(one) == repr(other))


def _is_same_description(one: Any, other: Any) -> bool:
    if getattr(one, "scope", None) is not None or getattr(other, "scope", None) is not None:  # bound to some weights
        return False
    try:
        return bool(one == other)
    except ValueError:  # it has arrays in it
        return False


def _bound_to(function: Any) -> tuple[Any, ...]:
    """Return a function's defaults and what its closure holds.

    A function among those goes by its code alone, since it may be this very one.
    """
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            held.append(cell.cell_contents)
    return tuple(one.__code__ if type(one) is types.FunctionType else one for one in held)


def hides_state(value: Any) -> bool:
    return is_loader_class(type(value))


def is_loader_class(cls: type) -> bool:
    return not _HIDDEN.isdisjoint(lineage(cls))


def loader_reason(cls: type) -> str:
    advice = "take the batches from savegame.Batches(loader), and save that in its place"
    return f"is a {cls.__name__}, whose position cannot be restored; {advice}"


@per_class
def is_plain_class(cls: type) -> bool:
    """Return True if attributes are all there is to it. Bindings by SWIG and owners of a resource only look so."""
    if "multiprocessing.BaseProcess" in lineage(cls):  # a restored `pid` would have a stranger signalled
        return False
    return records.is_pure_python(cls) and member(cls, "thisown") is None and member(cls, "__del__") is None
