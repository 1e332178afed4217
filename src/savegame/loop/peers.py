"""The processes that share one Checkpointer. Here it is one alone; loop/ranks has the same for several."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from savegame.errors import SaveFailedError


class RanksDisagreeError(SaveFailedError):
    """A save failed for a reason that lies in the script, so it is raised whatever `on_error` says."""


class DirectoryLostError(SaveFailedError):
    """The run directory was deleted or moved under a save. `step()` and `save()` answer that with another save."""


class Peers:
    """Every rank calls the same methods in the same order, on its training thread. Values are JSON."""

    rank = 0
    count = 1

    @property
    def is_leader(self) -> bool:
        """Rank 0 holds the run, commits, and has the listeners."""
        return self.rank == 0

    def together(self, action: str) -> AbstractContextManager[None]:
        """A block that ends once it has on every rank. If it raised on any, all raise the same kind of error."""
        return nullcontext()

    def from_first(self, value: Any, action: str) -> Any:
        """Rank 0's value."""
        return value

    def from_all(self, value: Any, action: str) -> list[Any]:
        """Every rank's value."""
        return [value]

    def close(self) -> None:
        pass


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"


def world_size() -> int:
    """Return the number of ranks: of torch's default process group, or else of `jax.distributed`."""
    if distributed := torch_distributed():
        return int(distributed.get_world_size())
    return _place_in_jax()[1] if _has_jax_joined() else 1


def own_rank() -> int:
    if distributed := torch_distributed():
        return int(distributed.get_rank())
    return _place_in_jax()[0] if _has_jax_joined() else 0


def torch_distributed() -> Any:
    """Return `torch.distributed` if a process group is up, and otherwise None. Whoever has one has imported it."""
    distributed: Any = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


@cache
def _place_in_jax() -> tuple[int, int]:
    """Return the rank and the count. At exit JAX drops its backends, and asking it then would start them again."""
    jax = sys.modules["jax"]
    return int(jax.process_index()), int(jax.process_count())


def _has_jax_joined() -> bool:
    """Return True once `jax.distributed` is up. JAX's own answer would start its backends, and so forbid that."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state is not None and state.client is not None
