"""JAX's arrays and keys from their pickled parts, as NumPy arrays, and flax's containers as dicts."""

from __future__ import annotations

from typing import Any

from savegame.state.objects.records import Record
from savegame.transfer.foreign.numpy_values import Convert, NotBuilt
from savegame.transfer.foreign.pickles import PickledCall


def _array(call: PickledCall, convert: Convert) -> Any:
    """Build a NumPy array. JAX pickles the parts that NumPy would, and then the weak type, which NumPy lacks."""
    function, args, state, _ = call.args
    call.args = ()  # frees the pickled copy of its data
    return convert(PickledCall(function.text, args, state=state))


def _field(call: PickledCall, name: str) -> Any:
    if type(call.state) is not dict or name not in call.state:
        raise NotBuilt
    return call.state[name]


def _key(call: PickledCall, convert: Convert) -> Any:
    """Return a random key's data, as `jax.random.key_data` does."""
    return convert(_field(call, "_base_array"))


def _nnx_state(call: PickledCall, convert: Convert) -> Any:
    """Return an nnx state as nested dicts of arrays, as `nnx.to_pure_dict` does."""
    return _without_variables(convert(_field(call, "_mapping")))


def _without_variables(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_variables(inner) for key, inner in value.items()}
    if isinstance(value, Record) and "_var_metadata" in (fields := vars(value)):
        return next((fields[name] for name in ("_raw_value", "raw_value", "value") if name in fields), value)
    return value


BUILDERS = {
    "jax._src.array:_reconstruct_array": _array,
    "jax._src.device_array:reconstruct_device_array": _array,
    "jax._src.prng:PRNGKeyArray": _key,
    "jax._src.random.prng:PRNGKeyArray": _key,
    "flax.core.frozen_dict:FrozenDict": lambda call, convert: convert(
        call.args[0] if call.args else _field(call, "_dict")
    ),
    "flax.nnx.statelib:State": _nnx_state,
}
