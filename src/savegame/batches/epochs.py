"""What the two ways back to a batch have in common: the position, the generators and the saved state.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any

from savegame.batches import gaps
from savegame.batches.attributes import Attributes, is_torchs, samplers_of
from savegame.batches.contents import Contents, ObjectChange, survey_of
from savegame.batches.draws import DrawLog
from savegame.batches.files import OpenFiles
from savegame.batches.generators import Generators
from savegame.batches.rewinds import Rewind, steps_back
from savegame.errors import StateMismatchError
from savegame.loop.peers import world_size
from savegame.policy import spelling
from savegame.state.global_random import GlobalRandom
from savegame.state.items import Explained, per_rank
from savegame.state.restoring.mismatch import loading

_READERS = ("dataset", "collate_fn", "worker_init_fn")  # the parts of a loader that a worker gets
_SAMPLERS = ("sampler", "batch_sampler")
PARTS = ("generator", *_READERS, *_SAMPLERS)
_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers")


class Epochs(abc.ABC):
    """Reads a loader, one epoch after another.

    A loaded state takes effect at the next fetch: by then the items on which the dataset may depend are restored too.
    With `sets_epochs`, it calls `set_epoch` on the loader's parts before each epoch.

    With `bare`, which has the dataset's open files, it stands behind the script's own `iter(loader)`. A census then
    watches the loader, and training may run between an epoch's beginning and its first batch.
    """

    def __init__(self, loader: Any, *, sets_epochs: bool, bare: OpenFiles | None = None) -> None:
        self.epoch = -1
        self.position = 0  # the batches that this epoch has given
        self._loader = loader
        self._sets_epochs = sets_epochs
        self._is_bare = bare is not None
        self._is_watched = self._is_bare  # a census restores the loader's parts as they were at the save
        self._has_ended = False  # this epoch
        self._start: Contents | None = None  # of the dataset, when the workers or the stream began
        self._order: Contents | None = None  # of the samplers, when the log began. None for torch's own.
        self._attributes = Attributes(loader)
        survey = survey_of({} if bare else self._parts(*PARTS))
        self._files, self._generators = bare or OpenFiles(survey), Generators(survey)
        if bare:
            self._attributes.leave_streams()
            self._attributes.count_all_as_changed()
        self._log = DrawLog(self._generators)
        self._changes: dict[str, Any] = {}  # of the attributes, when the log began
        self._size: int | None = None  # of the dataset, likewise
        self._gaps: dict[str, str] = {}  # each with its reason
        self._iterator: Iterator[Any] = iter(())
        self._loaded: dict[str, Any] | None = None
        self.item: str | None = None  # its name under an adapter that hands it its state after the resume
        self._path: str | None = None  # where a resume has found it

    @abc.abstractmethod
    def _open(self) -> None:
        """Start the iterator of `self.epoch`."""

    @abc.abstractmethod
    def _next(self) -> Any: ...

    @abc.abstractmethod
    def _place(self) -> dict[str, Any]:
        """Return what `_return_to` needs beyond the epoch, the position and the log."""

    @abc.abstractmethod
    def _return_to(self, state: dict[str, Any], dataset: Rewind | None) -> None:
        """Rebuild the iterator. This may leave the generators in any state."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Let go of the workers."""

    @property
    def iterator(self) -> Any:
        """torch's own."""
        return self._iterator

    @property
    def generators(self) -> Generators:
        """Those that the loader may draw from."""
        return self._generators

    @property
    def is_over(self) -> bool:
        """Whether the epoch has ended, and no worker carries anything over to the next."""
        return self._has_ended and not self._loader.persistent_workers

    def leave_to_census(self) -> set[str]:
        """Return the attributes of the loader that it has to watch."""
        self._is_watched = True
        self._attributes.leave_streams()
        if self.epoch < 0 and not self._runs_users_code():
            self._generators = self._find_generators()
        return {*_READERS, *_SAMPLERS}

    def begin(self) -> None:
        self.catch_up()
        self.epoch, self.position, self._has_ended = self.epoch + 1, 0, False
        self._open()

    def fetch(self) -> Any:
        """Return the next batch of this epoch, or raise StopIteration."""
        self.catch_up()
        try:
            batch = self._next()
        except StopIteration:
            self._has_ended = True
            raise
        except Exception:  # the script may go on, and the loader then does so with the next batch
            self._gaps["failed_batch"] = gaps.FAILED_BATCH
            self.position += 1
            raise
        self.position += 1
        if self.position == 1 and self._runs_users_code():  # a dataset may make its generator when it is first read
            self._generators = self._find_generators()
            self._log.watch(self._generators)
        return batch

    def _parts(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self._loader, name, None) for name in names}

    def _has_torchs_samplers(self) -> bool:
        return all(map(is_torchs, samplers_of(self._loader).values()))

    def _runs_users_code(self) -> bool:
        """Return whether going back to a batch may call anything in this process but torch's samplers."""
        return True

    def _find_generators(self) -> Generators:
        if self._runs_users_code():
            return Generators(survey_of(self._parts(*PARTS)))
        own = {f"{path}.generator": getattr(one, "generator", None) for path, one in samplers_of(self._loader).items()}
        return Generators(survey_of(self._parts("generator") | own))

    def _dataset_contents(self) -> Contents:
        return Contents(self._parts(*_READERS))

    def _sampler_contents(self) -> Contents | None:
        return None if self._has_torchs_samplers() else Contents(self._parts(*_SAMPLERS), self._beyond_samplers())

    def _beyond_samplers(self) -> list[Any]:
        """Return what is not rewound with the samplers, though they may hold it."""
        return [self._loader.dataset]

    def _tell_dataset(self, epoch: int) -> None:
        self._tell([self._loader.dataset], epoch)

    def _tell_samplers(self, epoch: int) -> None:
        self._tell([self._loader, *samplers_of(self._loader).values()], epoch)

    def _tell(self, parts: list[Any], epoch: int) -> None:
        for part in parts if self._sets_epochs else ():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def _start_log(self) -> None:
        """Start the log of draws. From here, the calls that follow can be repeated."""
        self._note_parts()
        self._tell_samplers(self.epoch)
        self._generators = self._find_generators()
        self._log = DrawLog(self._generators)

    def _note_parts(self) -> None:
        self._changes, lost = self._attributes.changes()
        self._gaps = {gaps.name_of(path): gaps.NOT_STORED for path in lost} | self._files.gaps()
        self._tell_dataset(self.epoch)
        self._size, self._order = self._dataset_size(), self._sampler_contents()

    def _repeat_log(self, epoch: int, state: dict[str, Any]) -> Iterator[None]:
        self._tell_samplers(epoch)
        self._log = DrawLog(self._find_generators(), state["draws"])
        return self._log.again()

    def _dataset_size(self) -> int | None:
        return None

    def _is_resized(self) -> bool:
        return self._size is not None and self._size != self._dataset_size()

    def _settings(self) -> dict[str, Any]:
        found = {name: getattr(self._loader, name) for name in _SETTINGS}
        return {"reading": type(self).__name__, **{name: int(value or 0) for name, value in found.items()}}

    def _is_spent(self) -> bool:
        """Return whether nothing that began with this epoch will give another batch."""
        return self.is_over

    def _to_rewind(self, start: Contents) -> tuple[list[ObjectChange], dict[str, str]]:
        """Return the dataset's changes that have to be undone before it is read again, and the gaps among them."""
        return start.changes(), {}

    def _live_state(self) -> dict[str, Any]:
        place, rewinds = self._place(), {}
        found = dict(self._gaps)
        if self._loader.num_workers and not getattr(self._loader, "in_order", True):
            found["out_of_order"] = gaps.OUT_OF_ORDER
        if self._log.is_full:
            found["too_many_draws"] = gaps.TOO_MANY_DRAWS
        if self._is_resized():
            found["dataset_resized"] = gaps.RESIZED
        if self._start is not None and not self._is_spent():
            changes, foreign = self._to_rewind(self._start)
            rewinds["dataset"], lost = steps_back(self._start, changes)
            if lost and self._loader.num_workers:  # it may lead to a whole trainer, whose past is not worth storing
                rewinds["dataset"] = []
            reason = gaps.AFTER_WORKERS if self._loader.num_workers else gaps.NOT_STORED
            found |= foreign | dict.fromkeys(map(self._start.gap_name, lost), reason)
        if self._order is not None and self._is_watched:  # the checksum of the indices tells if any other mattered
            rewinds["samplers"], _ = steps_back(self._order, self._order.changes())
        return {
            "epoch": self.epoch,
            "position": self.position,
            "ranks": world_size(),
            "settings": self._settings() if self.epoch >= 0 else {},  # at the start, they would pass for edits
            "attributes": self._changes,
            "size": self._size,
            "draws": bytes(self._log.notes),
            "place": place,
            "rewinds": rewinds,
            "generators": {},
            "gaps": found,
        }

    def plain_state(self) -> dict[str, Any]:
        state = self._loaded or self._live_state()
        return {**state, "generators": dict(sorted({**state["generators"], **self._generators.read_own()}.items()))}

    def return_to(self, state: dict[str, Any]) -> dict[str, str]:
        """Load a `plain_state` and go back to its batch at once. Returns the gaps that the state does not have."""
        if state["ranks"] != world_size():
            raise StateMismatchError("the number of ranks has changed")
        self.load_state_dict(state)
        self.catch_up()
        return {name: reason for name, reason in self._gaps.items() if name not in state["gaps"]}

    def state_dict(self) -> dict[str, Any]:
        state = self.plain_state()
        return {
            **state,
            "position": per_rank(state["position"]),  # which makes the whole item each rank's own
            "gaps": {name: Explained(str(reason)) for name, reason in sorted(state["gaps"].items())},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._path = loading.get()
        if state["ranks"] != world_size():  # the resume reports that, and each rank's share is another
            state = {**state, "position": 0, "epoch": state["epoch"] - bool(state["position"]), "ranks": world_size()}
        if state["position"] or self._is_bare:
            self._check(state)
        self._close()
        self._start, self._order, self._has_ended = None, None, False
        self.epoch, self.position = state["epoch"], state["position"]
        self._generators.write(state["generators"])
        self._loaded = dict(state)

    def _or_start_over(self) -> str:
        if not (path := self.item or self._path):
            return ""
        skip = spelling.options(method=None if self.item else "resume", skip=[path])
        return f", or use {skip} for one start, to read the data from its beginning"

    def _check(self, state: dict[str, Any]) -> None:
        saved, live = state["settings"], self._settings()
        if changed := [f"{name}: saved {saved[name]}, live {live[name]}" for name in live if saved[name] != live[name]]:
            raise StateMismatchError(
                f"The DataLoader has changed ({'; '.join(changed)}), so it would give other batches. "
                f"Set it up as it was{'' if loading.get() else self._or_start_over()}."  # a resume adds that itself
            )

    def catch_up(self) -> None:
        """Go back to the saved batch, if this is the first call since a load."""
        state = self._loaded
        if state is None:
            return
        self._changes, self._size, self._gaps = state["attributes"], state["size"], dict(state["gaps"])
        self._generators = self._find_generators()
        everywhere, own = GlobalRandom().state_dict(), {**state["generators"], **self._generators.read()}
        try:
            if self.position or self._is_bare:
                self._go_back(state)
                self._generators = self._find_generators()
                self._log.watch(self._generators)
        finally:
            self._generators.write(own)
            GlobalRandom().load_state_dict(everywhere)
        self._loaded = None

    def _go_back(self, state: dict[str, Any]) -> None:
        """Rewind the loader's parts, repeat the calls, and leave the parts as they were restored."""
        steps = state.get("rewinds", {})
        dataset = Rewind(self._dataset_contents(), steps["dataset"]) if "dataset" in steps else None
        order = self._sampler_contents() if "samplers" in steps and self._is_watched else None
        samplers = order and Rewind(order, steps["samplers"])
        if samplers:
            samplers.apply()
        with self._attributes.rewound(self._changes):
            if not self._is_watched:
                self._tell_dataset(self.epoch)
                dataset = dataset and Rewind(self._dataset_contents(), steps["dataset"])
            self._order = self._sampler_contents()
            self._return_to(state, dataset)
        wrong = [*(samplers.undo() if samplers else ()), *(self._go_forward(dataset) if dataset else ())]
        wrong += (label for rewind in (samplers, dataset) if rewind for label in rewind.not_found)
        if wrong and self._is_watched and not self._gaps:
            raise StateMismatchError(
                f"The DataLoader went back to its batch, but {', '.join(sorted(set(wrong)))} did not come "
                f"out as it was saved. Let only the loader or only the training loop change it"
                f"{self._or_start_over()}."
            )

    def _go_forward(self, dataset: Rewind) -> list[str]:
        """Leave the dataset as it was restored. Returns the labels of what is not."""
        return dataset.undo()
