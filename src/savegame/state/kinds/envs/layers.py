"""An env is a chain of layers: the simulator and its wrappers. This is what is known of the standard ones.

Classes are recognised by package and name, so nothing is imported and Gymnasium 0.29 and 1.x share one table.

A *blueprint* has the attributes from which an object that training made is built anew (`state/kinds/base.py`).
"""

from __future__ import annotations

import functools
import gc
import re
from typing import Any, NamedTuple

from savegame.arrays import bulk
from savegame.state import items
from savegame.state.kinds import outputs
from savegame.state.objects import records
from savegame.state.objects.lineage import inherits, is_a, lineage, package, per_class, short_name

LIBRARIES = ("gymnasium", "stable_baselines3", "ale_py", "shimmy")  # whose envs are known attribute by attribute
_SB3 = "stable_baselines3."
_ENVS = {"gymnasium.Env", "gymnasium.VectorEnv", _SB3 + "VecEnv"}
_INNER = {
    "gymnasium.Wrapper": "env",
    "gymnasium.VectorWrapper": "env",
    "gymnasium.VectorEnvWrapper": "env",
    _SB3 + "VecEnvWrapper": "venv",
}
_IN_PROCESS = {"gymnasium.SyncVectorEnv", _SB3 + "DummyVecEnv"}
_ATARI = {"ale_py.AtariEnv", "shimmy.AtariEnv"}
_DECLARED_SPACES = ("action_space", "observation_space")
_SIMPLE_SPACES = {"gymnasium.Box", "gymnasium.Discrete", "gymnasium.MultiDiscrete", "gymnasium.MultiBinary"}
_DESCRIPTION = "spec _cached_spec _saved_kwargs metadata _metadata render_mode _ezpickle_args _ezpickle_kwargs"
# Attributes that describe an env, show it, or connect it to its workers.
_NOT_STATE = {
    "gymnasium.Env": _DESCRIPTION,
    "gymnasium.VectorEnv": f"{_DESCRIPTION} closed viewer env_fns copy observation_mode autoreset_mode _actions",
    "gymnasium.AsyncVectorEnv": "parent_pipes processes error_queue _state shared_memory context daemon worker "
    "max_concurrency _semaphore",
    "gymnasium.MujocoEnv": "fullpath width height camera_name camera_id mujoco_renderer",
    "gymnasium.BaseMujocoEnv": "fullpath width height camera_name camera_id mujoco_renderer",
    "ale_py.AtariEnv": "_action_set",
    "shimmy.AtariEnv": "_action_set _render_mode",
    _SB3 + "VecEnv": f"{_DESCRIPTION} class_attributes",
    _SB3 + "SubprocVecEnv": "remotes work_remotes processes waiting closed",
    _SB3 + "Monitor": "results_writer",
    _SB3 + "VecMonitor": "results_writer",
}
# Layers that only watch, and so may be added or removed between runs, with the counters that are worth keeping.
_WATCHERS = {
    "gymnasium.PassiveEnvChecker": (),
    "gymnasium.HumanRendering": (),
    "gymnasium.RenderCollection": (),
    "gymnasium.RecordVideo": ("step_id", "episode_id"),
    _SB3 + "VecVideoRecorder": ("step_id",),
}
# Readings of a clock, which mean nothing in another process, and the function of `time` that each comes from.
_CLOCKS = {
    "gymnasium.RecordEpisodeStatistics": {"episode_start_time": "perf_counter", "episode_start_times": "perf_counter"},
    _SB3 + "Monitor": {"t_start": "time"},
    _SB3 + "VecMonitor": {"t_start": "time"},
}
_DURATIONS = {"gymnasium.RecordEpisodeStatistics": "time_queue", _SB3 + "Monitor": "episode_times"}
_STATISTIC = re.compile(r"(^|_)(rms|mean|mu|var|variance|std|sigma|m2|count|n|sum|sumsq|min|max)s?($|_)", re.IGNORECASE)
_TRAINED = {"torch.Module", "torch.Optimizer", "torch.Parameter"}
_TOTALS = ("episode_count", "return_queue", "length_queue", "_np_random", "_np_random_seed")


def is_env_class(cls: type) -> bool:
    return not _ENVS.isdisjoint(lineage(cls))


def is_space_class(cls: type) -> bool:
    return "gymnasium.Space" in lineage(cls)


def is_env(value: Any) -> bool:
    return is_env_class(type(value))


def is_space(value: Any) -> bool:
    return is_space_class(type(value))


def is_atari(value: Any) -> bool:
    return not _ATARI.isdisjoint(lineage(type(value)))


class Traits(NamedTuple):
    """What the tables above say of one class of layers."""

    inner: str | None  # the attribute that holds the wrapped env
    counters: tuple[str, ...] | None  # None unless it only watches
    clocks: dict[str, str]
    durations: list[str]  # the attributes that list how long episodes took
    not_state: frozenset[str]


@per_class
def traits_of(cls: type) -> Traits:
    def entries(table: dict[str, Any]) -> list[Any]:
        return [entry for name, entry in table.items() if name in lineage(cls)]

    inner, durations = entries(_INNER), entries(_DURATIONS)
    clocks = {name: clock for entry in entries(_CLOCKS) for name, clock in entry.items()}
    omitted = frozenset([*" ".join(entries(_NOT_STATE)).split(), *clocks, *inner, *durations])
    return Traits(next(iter(inner), None), _WATCHERS.get(short_name(cls)), clocks, durations, omitted)


def chain(env: Any) -> dict[str, Any]:
    """Return an env's layers by class name, innermost first. A registered class speaks for all that it wraps."""
    found = [env]
    while (name := traits_of(type(found[-1])).inner) and not items.registered(type(found[-1])):
        if (inner := vars(found[-1]).get(name)) is None:
            break
        found.append(inner)
    named: dict[str, Any] = {}
    for layer in reversed(found):
        name = type(layer).__name__
        while name in named:
            name += "'"
        named[name] = layer
    return named


def only_watches(layer: Any) -> bool:
    return traits_of(type(layer)).counters is not None


def has_state(layer: Any) -> bool:
    """Return False for a layer that only watches, and counts nothing."""
    counters = traits_of(type(layer)).counters
    return counters is None or bool(counters and state_of(layer))


def is_watcher_name(name: str) -> bool:
    return any(known.endswith("." + name.rstrip("'")) for known in _WATCHERS)


def holds_envs(layer: Any) -> bool:
    return not _IN_PROCESS.isdisjoint(lineage(type(layer)))


def not_state(cls: Any) -> frozenset[str]:
    return traits_of(cls).not_state


def state_of(layer: Any) -> dict[str, Any]:
    """Return the attributes that may be state."""
    fields, traits = records.fields_of(layer), traits_of(type(layer))
    if traits.counters is not None:
        return {name: fields[name] for name in traits.counters if name in fields}
    for name in traits.not_state.intersection(fields):
        del fields[name]
    return fields


def without_constructors(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a layer's attributes for its blueprint. A vector env has no more use for what made its envs."""
    return {**fields, "env_fns": []} if "env_fns" in fields else fields


def is_declared_space(name: str, value: Any) -> bool:
    """Return True for an action or observation space, of which only the generators are state.

    Any other space, such as one of goals, may be changed as a run goes.
    """
    return name.endswith(_DECLARED_SPACES) and is_space(value)


def declared_spaces(fields: dict[str, Any]) -> list[str]:
    return [name for name in _named_as_spaces(tuple(fields)) if is_space(fields[name])]


@functools.lru_cache(maxsize=1024)
def _named_as_spaces(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name.endswith(_DECLARED_SPACES))


def subspaces(space: Any) -> list[Any]:
    """Return the space and all those inside it. Each samples with a generator of its own."""
    found = [space]
    if short_name(type(space)) in _SIMPLE_SPACES:
        return found
    for value in vars(space).values():
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else (value,)
        found += (one for child in inner if is_space(child) for one in subspaces(child))
    return found


def lasting(layer: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that still hold when the episode under way is lost."""
    normalises = "normali" in type(layer).__name__.lower() or _has_moments(fields)
    return {
        name: value
        for name, value in fields.items()
        if name in _TOTALS
        or only_watches(layer)
        or is_declared_space(name, value)
        or (name == "envs" and holds_envs(layer))
        or (normalises and _STATISTIC.search(name))
        or _is_normaliser(value)
        or _has_weights(value)
    }


def _has_weights(value: Any) -> bool:
    """Return True if a module or an optimizer lies in or below a plain value, as in a wrapper that learns a bonus."""
    level, met = [value], set[int]()
    while level:
        below: list[Any] = []
        for cls, _, alike in bulk.by_class(level):
            if not _TRAINED.isdisjoint(lineage(cls)):
                return True
            is_object = outputs.is_plain_class(cls) and not (is_env_class(cls) or outputs.stays_live(alike[0]))
            if is_object or inherits(cls, (dict, list, tuple)):
                new = {id(one): one for one in alike if id(one) not in met}
                met.update(new)
                below += gc.get_referents(*new.values())
        level = below
    return False


def _has_moments(fields: dict[str, Any]) -> bool:
    words = {word for name in fields for word in name.lower().split("_")}
    return "mean" in words and not words.isdisjoint(("var", "variance", "std", "m2"))


def _is_normaliser(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        inner = list(value.values() if isinstance(value, dict) else value)
        return bool(inner) and all(hasattr(one, "__dict__") and _is_normaliser(one) for one in inner)
    if is_env(value) or not records.is_pure_python(type(value)):
        return False
    named = re.search("normali|running(mean|stat)", type(value).__name__, re.IGNORECASE)
    return bool(named) or _has_moments(records.fields_of(value))


def statistics(layer: Any) -> dict[str, Any]:
    """Return the attributes that outlast an episode and make up the layer's normalisers."""
    found = {} if only_watches(layer) else lasting(layer, state_of(layer))
    return {name: one for name, one in found.items() if name not in (*_TOTALS, "envs") and not is_space(one)}


def describe(named: dict[str, Any]) -> str:
    """Describe what must be the same for a saved state to fit."""
    names = [name for name, layer in named.items() if not only_watches(layer)]
    core = next(iter(named.values()))
    own = vars(core)
    details = [f"{own['num_envs']} envs"] if "num_envs" in own else []
    if is_atari(core):
        details.append(str(own.get("_game")))
    if "autoreset_mode" in own:
        details.append(f"autoreset {getattr(own['autoreset_mode'], 'name', own['autoreset_mode'])}")
    if package(type(core)) in LIBRARIES:  # other envs may change their spaces as they go
        spaces = (own.get(name) for name in ("observation_space", "action_space"))
        details.append(" -> ".join(str(getattr(space, "shape", None)) for space in spaces))
    return " < ".join([f"{names[0]}({', '.join(details)})" if details else names[0], *names[1:]])


def settle(layer: Any) -> None:
    """Turn off the first-step check of Gymnasium's checker.

    Gymnasium's checker compares the first step with the first reset, and a restored env needs no reset.
    """
    if is_a(layer, "gymnasium.PassiveEnvChecker") and not layer.checked_reset:
        layer.checked_step = layer.checked_data_reuse = True
