"""What the two ways back to a batch have in common: the position, the generators and the saved state."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Any

from savegame.batches.attributes import Attributes
from savegame.batches.draws import DrawLog
from savegame.batches.generators import Generators
from savegame.errors import StateMismatchError
from savegame.loop.peers import world_size
from savegame.state.global_random import GlobalRandom
from savegame.state.items import inexact, per_rank

_PARTS = ("generator", "dataset", "sampler", "batch_sampler", "collate_fn", "worker_init_fn")
_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers")
START_OVER = "or resume(skip=[NAME]) with the name of this item to start the data from its beginning"


class Epochs(abc.ABC):
    """Reads a loader, one epoch after another.

    A loaded state takes effect at the next fetch: by then the items on which the dataset may depend are restored too.
    """

    def __init__(self, loader: Any, set_epoch: Callable[[int], None]) -> None:
        self.epoch = -1
        self.position = 0  # the batches that this epoch has given
        self._loader = loader
        self._set_epoch = set_epoch
        self._attributes = Attributes(loader)
        self._generators = self._find_generators()
        self._log = DrawLog(self._generators)
        self._changes: dict[str, Any] = {}  # of the attributes, when the log began
        self._size: int | None = None  # of the dataset, likewise
        self._gaps: set[str] = set()
        self._iterator: Iterator[Any] = iter(())
        self._loaded: dict[str, Any] | None = None

    @abc.abstractmethod
    def _open(self) -> None:
        """Start the iterator of `self.epoch`."""

    @abc.abstractmethod
    def _next(self) -> Any: ...

    @abc.abstractmethod
    def _place(self) -> dict[str, Any]:
        """What `_return_to` needs beyond the epoch, the position and the log."""

    @abc.abstractmethod
    def _return_to(self, state: dict[str, Any]) -> None:
        """Rebuild the iterator. This may leave the generators in any state."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Let go of the workers."""

    def begin(self) -> None:
        self.catch_up()
        self.epoch, self.position = self.epoch + 1, 0
        self._open()

    def fetch(self) -> Any:
        """The next batch of this epoch, or StopIteration."""
        self.catch_up()
        try:
            batch = self._next()
        except StopIteration:
            raise
        except Exception:  # the script may go on, and the loader then does so with the next batch
            self._gaps.add("failed_batch")
            self.position += 1
            raise
        self.position += 1
        if self.position == 1:  # a dataset may make its generator when it is first read
            self._generators = self._find_generators()
            self._log.watch(self._generators)
        return batch

    def _find_generators(self) -> Generators:
        return Generators({f"loader.{name}": getattr(self._loader, name, None) for name in _PARTS})

    def _start_log(self) -> None:
        """From here, the calls that follow can be repeated."""
        self._changes, lost = self._attributes.changes()
        self._gaps = {f"{path.replace('.', '_')}_changed" for path in lost}
        self._size = self._dataset_size()
        self._set_epoch(self.epoch)
        self._generators = self._find_generators()
        self._log = DrawLog(self._generators)

    def _repeat_log(self, epoch: int, state: dict[str, Any]) -> Iterator[None]:
        self._set_epoch(epoch)
        self._log = DrawLog(self._find_generators(), state["draws"])
        return self._log.again()

    def _dataset_size(self) -> int | None:
        return None

    def _settings(self) -> dict[str, Any]:
        found = {name: getattr(self._loader, name) for name in _SETTINGS}
        return {"reading": type(self).__name__, **{name: int(value or 0) for name, value in found.items()}}

    def _all_gaps(self) -> set[str]:
        causes = {
            "out_of_order": self._loader.num_workers and not getattr(self._loader, "in_order", True),
            "too_many_draws": self._log.is_full,
            "dataset_resized": self._size is not None and self._size != self._dataset_size(),
        }
        return self._gaps | {name for name, applies in causes.items() if applies}

    def state_dict(self) -> dict[str, Any]:
        state = self._loaded or {
            "epoch": self.epoch,
            "position": self.position,
            "ranks": world_size(),
            "settings": self._settings(),
            "attributes": self._changes,
            "size": self._size,
            "draws": bytes(self._log.notes),
            "place": self._place(),
            "generators": {},
            "gaps": self._all_gaps(),
        }
        own = {name: one for name, one in self._generators.read().items() if name.startswith("loader.")}
        return {
            **state,
            "position": per_rank(state["position"]),  # which makes the whole item each rank's own
            "generators": dict(sorted({**state["generators"], **own}.items())),
            "gaps": {name: inexact(True) for name in sorted(state["gaps"])},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["ranks"] != world_size():  # the resume reports that, and each rank's share is another
            state = {**state, "position": 0, "epoch": state["epoch"] - bool(state["position"]), "ranks": world_size()}
        if state["position"]:
            self._check(state)
        self._close()
        self.epoch, self.position = state["epoch"], state["position"]
        self._generators.write(state["generators"])
        self._loaded = dict(state)

    def _check(self, state: dict[str, Any]) -> None:
        saved, live = state["settings"], self._settings()
        if changed := [f"{name}: saved {saved[name]}, live {live[name]}" for name in live if saved[name] != live[name]]:
            raise StateMismatchError(
                f"The DataLoader of a Batches has changed ({'; '.join(changed)}), so it would give other batches. "
                f"Set it up as it was, {START_OVER}."
            )

    def catch_up(self) -> None:
        """Does something only the first time after a load."""
        state = self._loaded
        if state is None:
            return
        self._changes, self._size, self._gaps = state["attributes"], state["size"], set(state["gaps"])
        everywhere, own = GlobalRandom().state_dict(), {**state["generators"], **self._generators.read()}
        try:
            if self.position:
                with self._attributes.rewound(self._changes):
                    self._return_to(state)
                self._generators = self._find_generators()
                self._log.watch(self._generators)
        finally:
            self._generators.write(own)
            GlobalRandom().load_state_dict(everywhere)
        self._loaded = None
