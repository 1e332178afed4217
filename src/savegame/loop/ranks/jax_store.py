"""The key-value store of `jax.distributed`, behind the four calls of torch's that a `Channel` makes."""

from __future__ import annotations

import sys
from collections.abc import Callable

from savegame.errors import SavegameError


class JaxStore:
    """A wrapper of JAX's client, which has no public name. Its failures are RuntimeErrors, as torch's are."""

    def __init__(self) -> None:
        self._client = sys.modules["jax._src.distributed"].global_state.client
        if not hasattr(self._client, "key_value_increment"):
            raise SavegameError(
                f"JAX {sys.modules['jax'].__version__} is too old for one Checkpointer across processes. Upgrade to "
                "JAX 0.10, or pass distributed=False and give each process its own directory."
            )

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def add(self, key: str, amount: int) -> int:
        return int(self._client.key_value_increment(key, amount))

    def delete_key(self, key: str) -> None:
        self._client.key_value_delete(key)

    def compare_set(self, key: str, expected: str, desired: str) -> bytes:
        """Return the key's value, or `expected` if it has none. A channel only reads with this, and never sets."""
        assert expected == desired
        try:
            return bytes(self._client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if not str(error).startswith("NOT_FOUND"):
                raise
            return expected.encode()


def before_shutdown(action: Callable[[], None]) -> None:
    """Have `jax.distributed.shutdown()` call `action` first, since it ends the store. JAX also calls it at exit."""
    state = sys.modules["jax._src.distributed"].global_state

    def shutdown() -> None:
        action()
        type(state).shutdown(state)

    state.shutdown = shutdown
