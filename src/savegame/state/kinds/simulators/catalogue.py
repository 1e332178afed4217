"""Which envs are simulators, and so may be replayed. An env that could be driving hardware is not."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from savegame.policy import quantities
from savegame.state.kinds import outputs
from savegame.state.objects import native_code, records, territory
from savegame.state.objects.lineage import bases, class_name, lineage, member, module_of, package, per_class, short_name
from savegame.state.objects.territory import Owner


@dataclass(frozen=True)
class Simulator:
    """How the objects of a class are recorded."""

    methods: tuple[str, ...] = ("reset", "step", "render")  # that change it
    independent_episodes: bool = False  # nothing but its generators outlasts a reset
    ignore: tuple[str, ...] = ()  # attributes that a replay need not arrive at
    is_sealed: bool = False  # its code is known, and draws from no global generator
    is_declared: bool = False  # by the user, who answers for what it connects to
    is_vector: bool = False  # it resets its envs by itself, and keeps all their state natively
    checks_info: bool = False  # its info holds no wall time, and tells more than its observations
    settings: Callable[[Any], Any] | None = None  # of a vector env: what decides where it begins, if that can be read


def _settings_of_pool(pool: Any) -> Any:
    return {name: one for name, one in pool.config.items() if "thread" not in name and name != "base_path"}


_SEALED = Simulator(is_sealed=True)
_VECTOR = Simulator(("reset", "step", "send", "recv"), is_sealed=True, is_vector=True)
_POOL = replace(_VECTOR, methods=(*_VECTOR.methods, "async_reset", "_reset"), settings=_settings_of_pool)
_EPISODIC = Simulator(independent_episodes=True)
# By the module that a class is in or below, and its name. A subclass inherits only that it is a simulator.
_KNOWN = {
    ("gymnasium.envs.box2d", "LunarLander"): replace(_SEALED, independent_episodes=True),
    ("gymnasium.envs.box2d", "CarRacing"): replace(_SEALED, independent_episodes=True),
    ("gymnasium.envs.box2d", "BipedalWalker"): _SEALED,  # its world outlasts a reset, and orders the contacts
    ("envpool", "EnvPoolMixin"): _POOL,
    ("ale_py", "AtariVectorEnv"): replace(_VECTOR, checks_info=True),
    ("gym_pusht", "PushTEnv"): _EPISODIC,
    ("panda_gym", "RobotTaskEnv"): Simulator(),
    ("pybullet_envs_gymnasium", "MJCFBaseBulletEnv"): Simulator(),
    ("pettingzoo.butterfly.pistonball", "raw_env"): _EPISODIC,
    ("pettingzoo.butterfly.knights_archers_zombies", "raw_env"): Simulator(),
    ("pettingzoo.sisl.multiwalker", "raw_env"): Simulator(),
    ("dm_control.composer", "Environment"): Simulator(("reset", "step")),
    ("mani_skill.envs", "BaseEnv"): Simulator(("reset", "step")),
    ("robosuite.environments", "MujocoEnv"): Simulator(("reset", "step")),
}
PHYSICS = frozenset(("Box2D", "pymunk", "pybullet", "pybullet_utils", "pybullet_data"))
_OTHER_ENVS = frozenset(("gym.Env", "pettingzoo.AECEnv", "pettingzoo.ParallelEnv", "dm_env.Environment"))
# The parts of the standard library by which a program reaches a device, a network or another program.
_CONNECTIONS = frozenset(
    (
        *("socket", "ssl", "select", "selectors", "asyncio", "http", "urllib", "xmlrpc", "socketserver", "telnetlib"),
        *("subprocess", "multiprocessing", "ctypes", "mmap", "fcntl", "termios", "tty", "pty"),
    )
)

DECLARED: dict[str, Simulator] = {}  # by class name


def register_simulator(
    cls: type,
    *,
    methods: Iterable[str] = ("reset", "step", "render"),
    independent_episodes: bool = False,
    ignore: Iterable[str] = (),
) -> None:
    """Declare that a class is a deterministic simulator, so that a resume may replay the calls that it has had.

    Never declare an env that drives hardware. If the simulator can give its state, use `register` instead.

    Args:
        cls: The class of the innermost env, without wrappers. Its subclasses are declared with it.
        methods: All those that change the simulator. Their arguments must be numbers, arrays, texts and containers.
        independent_episodes: Promise that nothing but the env's generators outlasts `reset`. Only the episode under
            way is then replayed.
        ignore: Attributes that need not come out the same after a replay, such as readings of a clock.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_simulator() takes a class, such as type(env.unwrapped), not {cls!r:.80}")
    if not lineage(cls).isdisjoint(("gymnasium.Wrapper", "gymnasium.VectorWrapper")):
        raise ValueError(f"{cls.__name__} is a wrapper. Register type(env.unwrapped).")
    names = quantities.names(methods, "methods")
    if not cls.__dictoffset__:
        raise TypeError(f"{cls.__name__} takes no attributes, so its calls cannot be recorded. Register a subclass.")
    missing = [name for name in names if not callable(getattr(cls, name, None)) and name != "render"]
    if missing or not names:
        raise ValueError(f"methods must name methods of {cls.__name__}, not {missing or list(names)!r}")
    ignored = quantities.names(ignore, "ignore")
    DECLARED[class_name(cls)] = Simulator(names, bool(independent_episodes), ignored, is_declared=True)


def declared(cls: type) -> Simulator | None:
    return next(filter(None, map(DECLARED.get, map(class_name, bases(cls)))), None) if DECLARED else None


@per_class
def known(cls: type) -> Simulator | None:
    for base in bases(cls):
        for (module, name), simulator in _KNOWN.items():
            if short_name(base).endswith(f".{name}") and f"{module_of(base)}.".startswith(f"{module}."):
                return _as_inherited(cls, base, simulator)
    return None


def _as_inherited(cls: type, base: type, simulator: Simulator) -> Simulator:
    if base is not cls and not simulator.is_vector:
        return Simulator(simulator.methods)
    if base.__name__ == "LunarLander" and "b2World" not in member(base, "reset").__code__.co_names:
        return _SEALED  # before Gymnasium 1.0, its world outlasts a reset
    return simulator


@per_class
def is_other_simulator(cls: type) -> bool:
    """Return True for a simulator with another interface than Gymnasium's."""
    if known(cls):
        return True
    if _OTHER_ENVS.isdisjoint(lineage(cls)) or PHYSICS.isdisjoint(sys.modules):
        return False
    return any(not PHYSICS.isdisjoint(native_code.libraries_named_by(base)) for base in bases(cls)[:-1])


def uses_physics(classes: Iterable[type]) -> bool:
    return any(package(cls) in PHYSICS or not PHYSICS.isdisjoint(native_code.used_by(cls).libraries) for cls in classes)


def connection(env_class: type, classes: Iterable[type]) -> str | None:
    """Return what an env holds or uses that may lead to a device or another program. `classes` are of what it holds."""
    own = {package(base) for base in bases(env_class)}
    for cls in classes:
        top = package(cls).lstrip("_")
        if outputs.is_file_class(cls) or top in _CONNECTIONS:
            return cls.__name__
        is_users = territory.is_users(module_of(cls)) and records.is_pure_python(cls)
        if package(cls) in PHYSICS or (known(env_class) and not is_users):
            continue
        if not is_users and not _is_harmless(package(cls), own):
            return cls.__name__
        uses = native_code.used_by(cls)
        unknown = {name for name in uses.libraries if not _is_harmless(name, own)} | (uses.natives - PHYSICS)
        if unknown:
            return min(unknown)
    return None


def _is_harmless(name: str, own: set[str]) -> bool:
    if name.lstrip("_") in _CONNECTIONS:
        return False
    is_listed = name in own or name in PHYSICS or name in native_code.STATELESS or name in sys.stdlib_module_names
    return is_listed or territory.owner_of_module(name) is Owner.PLATFORM


def obstacle_of_vector(env: Any, simulator: Simulator) -> str | None:
    """Return why the calls of a native vector env could not be replayed. Nothing in its attributes would show that."""
    own, size = vars(env), vars(env).get("num_envs")
    if (getattr(type(env), "is_async", None) and env.is_async) or own.get("batch_size", size) != size:
        return "returns whichever envs finish first, which no replay could repeat"
    if own.get("is_xla_registered") or ("jax" in sys.modules and _is_compiled(env)):
        return BY_XLA
    methods = (one for one in gc.get_referrers(env) if type(one) is types.MethodType)
    if "ale" in own and any(one.__name__ in simulator.methods for one in methods):
        return "is called through a method that was taken from it before the loop, so its calls cannot be recorded"
    return None


BY_XLA = "is stepped by compiled code, whose calls cannot be recorded"


def _is_compiled(pool: Any) -> bool:
    """Return True if the functions from an EnvPool's `xla()` are about."""
    cells = {id(one) for one in gc.get_referrers(pool) if type(one) is types.CellType}
    functions = (one for one in gc.get_objects() if type(one) is types.FunctionType) if cells else ()
    ours = (one for one in functions if str(one.__module__).startswith("envpool"))
    return any(id(cell) in cells for function in ours for cell in function.__closure__ or ())
