"""The arrays of a JAX pytree or an nnx module, for a warm start."""

from __future__ import annotations

import sys
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from savegame.arrays import is_immutable, is_tensor, jax_arrays, jax_placement, leaf_of
from savegame.format import narrow
from savegame.state.objects import pytrees
from savegame.transfer import jax_sources, naming, sources

IMMUTABLE = (
    'cannot be changed in place. Put it in a dict, as in `held = {"policy": value}`, pass that, '
    'and take the new value from `held["policy"]`.'
)


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "Module", ()))


def is_tree(value: Any) -> bool:
    """Return True for an nnx module, or a container with some JAX array in it."""
    try:
        return is_module(value) or (pytrees.is_node(type(value)) and pytrees.has_arrays(value))
    except ValueError:  # a dict whose keys cannot be sorted is no pytree
        return False


def can_fill(value: Any) -> bool:
    """Return True for a tree that can be changed in place."""
    return is_module(value) or (isinstance(value, MutableMapping) and is_tree(value))


def by_name(source: Any) -> Any:
    """Turn a live pytree or nnx module into a dict of its leaves. Any other source stays as it is."""
    return dict(_flatten(source)[0]) if is_tree(source) else source


def _flatten(tree: Any) -> tuple[list[tuple[str, Any]], Any]:
    """Return the leaves with their dotted names, and the tree's structure. An nnx variable stands for its value."""
    if is_module(tree):
        nnx = sys.modules["flax.nnx"]
        tree = nnx.state(tree, nnx.Not(nnx.RngState))
    util = sys.modules["jax"].tree_util
    leaves, structure = util.tree_flatten_with_path(tree)
    named = []
    for path, leaf in leaves:
        is_variable = len(path) > 1 and path[-1] == util.GetAttrKey("value")
        named.append((".".join(map(_key_text, path[:-1] if is_variable else path)), leaf))
    return named, structure


def _key_text(entry: Any) -> str:
    """Return one entry of a key path as a part of a dotted name."""
    return str(next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), entry))


class JaxModel:
    """A pytree or an nnx module as a warm start sees it. `assign` takes the new tree if `target` is immutable."""

    def __init__(self, target: Any, assign: Callable[[Any], None]) -> None:
        self._target, self._assign = target, assign
        self._leaves, self._structure = _flatten(target)
        self.live = {name: leaf for name, leaf in self._leaves if sources.is_numeric(leaf)}
        if not self.live:
            raise ValueError("module has no weights.")
        for name, leaf in self.live.items():
            try:
                leaf_of(leaf)
            except TypeError as error:
                raise ValueError(f"{name} cannot be loaded into: {error}") from None

    def find(self, source: Any, item: str | None, rename: naming.Rename | None) -> sources.Weights:
        return jax_sources.find_weights(source, item, self.live.keys(), rename)

    def fits(self, name: str, saved: Any) -> bool:
        return tuple(saved.shape) == tuple(self.live[name].shape)

    def fitted(self, name: str, saved: Any) -> Any:
        """Return a copy, so that donating the model leaves the source alone."""
        return np.array(_as_numpy(saved), self.live[name].dtype, order="C")

    def resized(self, name: str, saved: Any, zero_new_inputs: bool) -> Any:
        result = np.array(self.live[name], order="C")
        if zero_new_inputs and result.ndim > 1 and name.rpartition(".")[2] == "kernel":
            result[..., saved.shape[-2] :, :] = 0  # flax's kernels end in (inputs, outputs)
        overlap = tuple(slice(min(sizes)) for sizes in zip(saved.shape, result.shape, strict=True))
        result[overlap] = _as_numpy(saved)[overlap]
        return result

    def memory(self, name: str) -> Any:
        return name

    def load(self, new: dict[str, Any]) -> None:
        tree = self._structure.unflatten(_like(leaf, new[name]) if name in new else leaf for name, leaf in self._leaves)
        if is_module(self._target):
            sys.modules["flax.nnx"].update(self._target, tree)
        elif can_fill(self._target):
            self._target.update(tree)
        else:
            self._assign(tree)


def _as_numpy(array: Any) -> np.ndarray:
    if not is_tensor(array):
        return np.asarray(array)
    leaf = leaf_of(array.detach())
    return narrow.as_numpy(leaf.tobytes(), leaf.dtype).reshape(leaf.shape)


def _like(live: Any, values: np.ndarray) -> Any:
    """Give `values` the type and the placement of `live`, so that nothing is compiled again."""
    if not is_immutable(live):
        return values
    return jax_arrays.build(values, live.dtype.name, {"weak": live.weak_type}, jax_placement.home_of(live))
