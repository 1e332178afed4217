"""MuJoCo's model and data as named arrays.

The integration state alone is not enough: envs read derived fields that are one substep old, which no
recomputation gives back, and domain randomisation writes to the model.

A *blueprint* has the attributes from which an object that training made is built anew (`state/kinds/base.py`).
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from savegame.state.kinds.envs import arena

_ASSETS, _ASSET_BYTES = ("tex_", "mesh_", "skin_", "bvh_", "oct_"), 64 << 10  # larger ones count as constant
_PLUGINS = ("plugin", "plugin_data")  # which hold addresses and slots of this process
_UNKNOWN_LAYOUT = "is of a release of MuJoCo whose contacts cannot be read, so they differ until the first step"
_NAMES: dict[tuple[Any, ...], tuple[list[str], list[str]]] = {}  # of arrays and of numbers, by type and sizes


def _sizes(obj: Any) -> tuple[int, ...]:
    if hasattr(obj, "qpos"):
        return len(obj.qpos), len(obj.qvel), len(obj.ctrl), len(obj.xpos), len(obj.geom_xpos), obj.nbuffer
    return obj.nq, obj.nv, obj.nu, obj.nbody, obj.ngeom, obj.nbuffer


def _members(obj: Any, sizes: tuple[int, ...]) -> tuple[list[str], list[str]]:
    key = (type(obj), *sizes)
    if key not in _NAMES:
        kind = type(obj).__name__
        found = {name: getattr(obj, name) for name in dir(obj) if not name.startswith("_")}
        arrays = {name: one for name, one in found.items() if isinstance(one, np.ndarray) and one.size}
        if kind == "MjData":
            names = [name for name, one in arrays.items() if arena.is_lasting(obj, one) and name not in _PLUGINS]
            _NAMES[key] = names, ["time"]
        elif kind == "MjModel":
            assets = [name for name, one in arrays.items() if name.startswith(_ASSETS) and one.nbytes > _ASSET_BYTES]
            _NAMES[key] = [name for name in arrays if name not in assets], []
        else:
            _NAMES[key] = list(arrays), [name for name, one in found.items() if type(one) in (int, float)]
    return _NAMES[key]


def arrays_of(obj: Any) -> dict[str, Any]:
    """Return the live arrays of a model or of its data that are saved and can be written."""
    return {name: one for name in _members(obj, _sizes(obj))[0] if (one := getattr(obj, name)).flags.writeable}


def _pack(obj: Any, sizes: tuple[int, ...]) -> dict[str, Any]:
    """Pack all of an object's arrays into one, because hundreds of small ones would make a save slow."""
    names, numbers = _members(obj, sizes)
    arrays = [getattr(obj, name) for name in names]
    index = " ".join(f"{name}:{one.nbytes}" for name, one in zip(names, arrays, strict=True))
    return {
        "index": np.frombuffer(bytearray(index.encode()), np.uint8),
        "bytes": np.frombuffer(bytearray().join(arrays), np.uint8),
        "numbers": {name: getattr(obj, name) for name in numbers},
    }


def _unpack(obj: Any, sizes: tuple[int, ...], state: dict[str, Any]) -> None:
    """Write packed arrays back by name, so that another release of MuJoCo takes the fields that it shares."""
    names, numbers = _members(obj, sizes)
    start = 0
    for entry in state["index"].tobytes().decode().split():
        name, _, size = entry.partition(":")
        saved, start = state["bytes"][start : start + int(size)], start + int(size)
        if name in names and (live := getattr(obj, name)).nbytes == saved.nbytes and live.flags.writeable:
            live.reshape(-1).view(np.uint8)[:] = saved
    for name in state["numbers"].keys() & numbers:
        setattr(obj, name, state["numbers"][name])


def difference(obj: Any, saved_sizes: Any) -> str | None:
    live = _sizes(obj)[:-1]
    if list(live) == saved_sizes:
        return None
    return f"saved a MuJoCo model with (nq, nv, nu, nbody, ngeom) = {tuple(saved_sizes)}, live {live}"


def capture_model(model: Any) -> tuple[dict[str, Any], str | None]:
    sizes = _sizes(model)
    parts = {"model": model, "opt": model.opt, "stat": model.stat}
    return {"sizes": list(sizes[:-1]), **{name: _pack(part, sizes) for name, part in parts.items()}}, None


def restore_model(model: Any, state: dict[str, Any]) -> None:
    sizes = _sizes(model)
    for name, part in {"model": model, "opt": model.opt, "stat": model.stat}.items():
        _unpack(part, sizes, state[name])


def capture_data(data: Any) -> tuple[dict[str, Any], str | None]:
    sizes = _sizes(data)
    state = {"sizes": list(sizes[:-1]), **_pack(data, sizes), "warnings": data.warning.number.copy()}
    contacts = arena.capture(data)
    return (state, _UNKNOWN_LAYOUT) if contacts is None else ({**state, "mj_arena": contacts}, None)


def restore_data(data: Any, state: dict[str, Any]) -> None:
    sizes = _sizes(data)
    _unpack(data, sizes, state)
    if len(state.get("warnings", ())) == len(data.warning):
        data.warning.number[:] = state["warnings"]
    if not ("mj_arena" in state and arena.restore(data, state["mj_arena"])) and hasattr(data, "model"):  # MuJoCo 3 on
        sys.modules["mujoco"].mj_forward(data.model, data)  # for the contacts; it also overwrites what was just set
        _unpack(data, sizes, state)


def _model_blueprint(model: Any) -> dict[str, Any]:
    mujoco = sys.modules["mujoco"]
    binary = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, binary)
    return {"binary": binary}


def _build_model(blueprint: dict[str, Any]) -> Any:
    return sys.modules["mujoco"].MjModel.from_binary_path("model.mjb", {"model.mjb": blueprint["binary"].tobytes()})


def _data_blueprint(data: Any) -> dict[str, Any] | None:
    return {"model": data.model} if hasattr(data, "model") else None  # from MuJoCo 3 on


MODEL_PLANS = _model_blueprint, _build_model
DATA_PLANS = _data_blueprint, lambda blueprint: sys.modules["mujoco"].MjData(blueprint["model"])
