"""Sorts the values that no handler takes: what stays live, what is saved by its attributes, and what is neither."""

from __future__ import annotations

import contextlib
import functools
import io
import types
import weakref
from typing import Any

from savegame.format.manifest import Gap
from savegame.state import items, records
from savegame.state.lineage import class_of, lineage, package

# They show, log or coordinate a run, and the script sets them up at every start.
_OUTPUTS = {
    *("pygame.Surface", "pygame.Clock", "pygame.Font", "pygame.Window", "matplotlib.Artist", "logging.Filterer"),
    *("gymnasium.MujocoRenderer", "gymnasium.BaseRender", "gymnasium.EnvSpec", "gymnasium.VideoRecorder"),
    *("mujoco.Renderer", "mujoco.MjvCamera", "mujoco.MjvOption", "mujoco.MjvScene", "mujoco.MjrContext"),
    *("mujoco.Handle", "mujoco.MjSpec", "_thread.lock", "_thread.RLock", "re.Pattern", "logging.LoggerAdapter"),
    *("torch.SummaryWriter", "torch.RemovableHandle", "torch.ProcessGroup", "torch.DeviceMesh", "torch.Stream"),
    *("torch.CUDAGraph", "torch.Event", "stable_baselines3.Logger", "argparse.ArgumentParser", "weakref.ReferenceType"),
    *("_csv.writer", "csv.DictWriter"),
    # These only describe a model or its numbers.
    *("torch.Graph", "torch.qscheme", "torch.memory_format", "torch.layout", "torch.finfo", "torch.iinfo"),
    "inspect.Signature",  # each of torchmetrics' metrics has one
}
# These describe a computation of JAX. They count as code, so it is noticed when training puts another in their place.
_DESCRIPTIONS = {
    *("jax.BaseMesh", "jax.P", "jax.PartitionSpec", "jaxlib.Sharding", "jaxlib.Device", "jax.ShapeDtypeStruct"),
    *("jaxlib.PyTreeDef", "jax.Stage", "flax.GraphDef", "flax.JitWrapped"),
    *("jax.ufunc", "jax.custom_jvp", "jax.custom_vjp"),  # as `jnp.add` and `jax.nn.relu` are
}
_OUTPUT_PACKAGES = {
    *("tqdm", "rich", "wandb", "tensorboard", "tensorboardX", "loguru", "mlflow", "threading", "concurrent"),
}
_OUR_DATA = ("savegame.Record", "savegame.Batches")
# Plain Python to look at, but the position that matters is in a generator or in other processes.
_HIDDEN = {"torch.DataLoader", "torch._BaseDataLoaderIter"}


def stays_live(value: Any) -> bool:
    """Whether the script sets this up at every start: code, and whatever only shows or logs the run."""
    if type(value) in weakref.ProxyTypes:
        return True
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        return not value.closed and not value.readable()
    return is_code(value) or _is_output_class(class_of(value))


def is_method(value: Any) -> bool:
    """Whether it is bound to an object that may have state, as `rng.random` is."""
    if type(value) is types.BuiltinMethodType:
        return value.__self__ is not None and not stays_live(value.__self__)
    return type(value) is types.MethodType


def is_code(value: Any) -> bool:
    if type(value) in weakref.ProxyTypes:
        return False
    cls = class_of(value)
    return items.is_configuration(value) or (callable(value) and not records.is_pure_python(cls)) or is_description(cls)


@functools.lru_cache(maxsize=1024)
def is_description(cls: Any) -> bool:
    is_linen = any(base.__module__ == "flax.linen.module" for base in cls.__mro__)  # whose weights are elsewhere
    return is_linen or not _DESCRIPTIONS.isdisjoint(lineage(cls))


@functools.lru_cache(maxsize=1024)
def _is_output_class(cls: Any) -> bool:
    if package(cls) == "savegame":
        return lineage(cls).isdisjoint(_OUR_DATA)
    names_part_of_a_model = package(cls) == "mujoco" and cls.__name__.endswith("Views")
    inherited = {name.partition(".")[0] for name in lineage(cls)}
    return names_part_of_a_model or not _OUTPUTS.isdisjoint(lineage(cls)) or not _OUTPUT_PACKAGES.isdisjoint(inherited)


def name_of(value: Any) -> str:
    """Tells what stays live from its like across processes, as far as names can."""
    named = value if is_code(value) and isinstance(getattr(value, "__qualname__", None), str) else class_of(value)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}".replace("__mp_main__", "__main__")


def is_same_code(one: Any, other: Any) -> bool:
    """Within one process. Lambdas, closures and partials share their names with others that act differently."""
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
    if is_code(one) and "__wrapped__" in getattr(one, "__dict__", ()):  # such as a jitted function
        return is_same_code(one.__wrapped__, getattr(other, "__wrapped__", None))
    if is_description(class_of(one)):
        return _is_same_description(one, other)
    return is_code(one) and name_of(one) == name_of(other)


def _is_same_description(one: Any, other: Any) -> bool:
    if getattr(one, "scope", None) is not None or getattr(other, "scope", None) is not None:  # bound to some weights
        return False
    try:
        return bool(one == other)
    except ValueError:  # it has arrays in it
        return False


def _bound_to(function: Any) -> tuple[Any, ...]:
    """Its defaults and its closure. A function in that goes by its code alone, since it may be this very one."""
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            held.append(cell.cell_contents)
    return tuple(one.__code__ if type(one) is types.FunctionType else one for one in held)


def hides_state(value: Any) -> bool:
    return not _HIDDEN.isdisjoint(lineage(class_of(value)))


def hidden_gap(value: Any, path: str) -> Gap:
    advice = "take the batches from savegame.Batches(loader), and save that in its place"
    return Gap(path, f"is a {type(value).__name__}, whose position cannot be restored; {advice}")


def is_plain_object(value: Any) -> bool:
    """Whether attributes are all there is to it. Bindings by SWIG and owners of a resource only look so."""
    cls = class_of(value)
    if "multiprocessing.BaseProcess" in lineage(cls):  # a restored `pid` would have a stranger signalled
        return False
    return records.is_pure_python(cls) and not hasattr(cls, "thisown") and not hasattr(cls, "__del__")
