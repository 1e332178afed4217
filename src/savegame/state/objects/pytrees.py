"""What the engine has to know about JAX's pytrees: which classes are values, and which arrays are weights."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from typing import Any

from savegame.arrays import jax_versions
from savegame.state.objects.lineage import lineage, member, package, per_class

# A part of a path. `weights` and `weight` alone are too common in replay buffers.
_WEIGHTS = re.compile(
    r"(?:^|\.)(?:(?P<optimizer>(?:\w+_)?opt(?:imizer)?_state)|(?!env_)(?:\w+_)?params|batch_stats|weights(?=\.))(?=\.|$)"
)
_LAYER = re.compile(r"(?=\.(?:kernel|bias)$)")


def is_node(cls: type) -> bool:
    """Return True if some library or the script has told JAX how to take this class apart."""
    try:
        return jax_versions.is_tree_node(cls)
    except TypeError:  # its metaclass lets no dict hold it
        return False


def is_value(cls: Any) -> bool:
    """Return True for a class of nodes that training replaces and never edits."""
    return is_node(cls) and getattr(member(cls, "__dataclass_params__"), "frozen", False)


def is_mutable(value: Any) -> bool:
    """Return True for an object of nnx or a `jax.Ref`, which compiled code changes in place."""
    return not lineage(type(value)).isdisjoint(("flax.Pytree", "flax.Variable", "jax.Ref"))


def has_arrays(value: Any) -> bool:
    jax = sys.modules["jax"]
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree_util.tree_leaves(value))


@per_class
def role_of(cls: Any) -> str | None:
    """Return what `Group.health` is for the arrays in an object of this class."""
    names = lineage(cls)
    if "flax.OptState" in names or (package(cls) == "optax" and issubclass(cls, tuple)):
        return "optimizer"
    return "module" if not names.isdisjoint(("flax.Param", "flax.BatchStat", "equinox.Module")) else None


@lru_cache(maxsize=1 << 16)
def weights_at(path: str) -> tuple[str, str] | None:
    """Return the path of the group and its role, if this path names a weight or an optimizer's slot."""
    if found := _WEIGHTS.search(path):
        return path[: found.end()], "optimizer" if found["optimizer"] else "module"
    return ("", "module") if _LAYER.search(path) else None
