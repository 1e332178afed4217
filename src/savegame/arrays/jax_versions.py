"""What differs between releases of JAX. Python 3.10 gets no later one than 0.6, and much RL code pins 0.4.

A private name is used only for the releases that lack the public one, and those no longer change.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def is_committed(array: Any) -> bool:
    return bool(array.committed if hasattr(type(array), "committed") else array._committed)


def is_tree_node(cls: type) -> bool:
    """Return whether JAX takes objects of this class apart as pytrees, which is False while JAX is not imported."""
    public, private = (sys.modules.get(name) for name in ("jax.tree_util", "jax._src.tree_util"))
    if hasattr(public, "is_tree_node"):
        return bool(public.is_tree_node(cls))  # type: ignore[union-attr]
    if not hasattr(private, "_registry"):
        return False
    return cls in private._registry or (issubclass(cls, tuple) and hasattr(cls, "_fields"))  # type: ignore[union-attr]


def without_mesh() -> AbstractContextManager[Any]:
    set_mesh = getattr(sys.modules["jax"], "set_mesh", None)
    return nullcontext() if set_mesh is None else set_mesh(None)  # type: ignore[no-any-return]


def weakly_typed(array: Any) -> Any:
    """Return the array with a weak type. No function of `jax.numpy` or `jax.lax` does that for every dtype."""
    if sys.modules["jax"].__version_info__ < (0, 6):
        return sys.modules["jax._src.lax.lax"]._convert_element_type(array, array.dtype, weak_type=True)
    from jax.extend.core.primitives import convert_element_type_p

    return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def weakly_joined(array: Any) -> Any:
    """Make an array that spans processes weak again, without a computation that all would have to join."""
    shards = [shard.data for shard in array.addressable_shards]
    return type(array)(array.aval.update(weak_type=True), array.sharding, shards, committed=True)


def key_implementation(key: Any) -> str | None:
    """Return the name of a key's generator, or None for a custom one."""
    found = sys.modules["jax"].random.key_impl(key)
    if isinstance(found, str):
        return found
    own = getattr(sys.modules.get("jax._src.prng"), "prngs", {})
    return next((name for name, implementation in own.items() if implementation is key._impl), None)


def axis_kinds(mesh: Any) -> list[str]:
    types = getattr(mesh, "axis_types", None)
    return [kind.name for kind in types] if isinstance(types, tuple) else ["Auto"] * len(mesh.axis_names)


def make_mesh(devices: Any, names: tuple[str, ...], kinds: list[str]) -> Any:
    sharding = sys.modules["jax"].sharding
    if set(kinds) <= {"Auto"}:
        return sharding.Mesh(devices, names)
    return sharding.Mesh(devices, names, axis_types=tuple(sharding.AxisType[kind] for kind in kinds))
