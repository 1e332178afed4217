"""The pipes, queues, processes and pools of multiprocessing. Their state is that of the workers behind them.

No one can tell where a pipe leads, so each stands for the whole *crew*: all children that are in no pool.

A *blueprint* has the attributes from which an object that training made is built anew (`base.py`). A *facet* is one
side of a live object, saved on its own (`base.py`).
"""

from __future__ import annotations

import os
import pkgutil
import socket
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from savegame import children
from savegame.children import Line, inside
from savegame.children.inside import Failure
from savegame.format.manifest import Gap
from savegame.format.paths import join
from savegame.state.findings import Findings
from savegame.state.kinds.base import MISSING, Accepts, Captured, Facet, Handler, Kind, Place, Saved, Scope, Stray
from savegame.state.objects import records
from savegame.state.objects.lineage import is_a, lineage

WORKER = "worker"  # the name of the item that a worker saves its variables as
_INSIDE = "savegame.state.in_worker"
_PATIENCE, _FIRST_PATIENCE = 2.0, 20.0  # seconds for which a save, and a start, wait for a busy worker
_CHANNELS = ("multiprocessing._ConnectionBase", "multiprocessing.Queue", "multiprocessing.SimpleQueue")
_POOLS = ("concurrent.ProcessPoolExecutor", "multiprocessing.Pool")
_OF_ANY_PROCESS = frozenset(
    "_identity _config _parent_pid _parent_name _popen _closed _target _args _kwargs _name _sentinel".split()
)
_WAIT = "Let each worker wait for its next message when a pass ends"
_UNKNOWN = "leads to a process that savegame cannot reach. Import savegame before multiprocessing starts the process"


def kind_of(cls: type) -> Kind | None:
    if not lineage(cls).isdisjoint(_POOLS):
        return None if "multiprocessing.ThreadPool" in lineage(cls) else POOL
    return None if lineage(cls).isdisjoint((*_CHANNELS, "multiprocessing.BaseProcess")) else CHANNEL


def begin(values: Iterable[Any], *, are_new: bool = False) -> None:
    """Start the baselines of the workers behind these values. With `are_new`, the crew's have begun already."""
    kinds = [(kind_of(type(value)), value) for value in values]
    for pool in (value for kind, value in kinds if kind is POOL):
        POOL.capture(pool, Scope(starts=True))
    if not are_new and any(kind is CHANNEL for kind, _ in kinds):
        CREW.capture(CREW, Scope(starts=True))


class _Workers(Handler):
    """Its state is a part for each worker."""

    reads_first = per_rank = True
    _lost: Sequence[Gap] = ()

    def lines(self, obj: Any) -> list[Line]:
        raise NotImplementedError

    def obstacle(self, obj: Any) -> str | None:
        """Return why the workers, who all wait, are not all that there is to save."""
        raise NotImplementedError

    def capture(self, obj: Any, scope: Scope) -> Captured:
        lines = self.lines(obj)
        with children.holding(lines, _FIRST_PATIENCE if scope.starts else _PATIENCE) as failure:
            if failure:
                return Captured([], {"workers": None}, gaps=[Gap("", f"has a worker that {failure.why}. {_WAIT}")])
            replies = children.call(lines, f"{_INSIDE}:capture", [scope.starts] * len(lines))
            gaps = [Gap("", why) for why in [self.obstacle(obj)] if why]
        if failure := next((one for one in replies if isinstance(one, Failure)), None):
            return Captured([], {"workers": None}, gaps=[Gap("", f"has a worker that {failure.why}")])
        gaps += (Gap("", f"has a worker whose {_within(gap)}") for _, _, some in replies for gap in some)
        return Captured([part for part, _, _ in replies], {"workers": [info for _, info, _ in replies]}, gaps=gaps)

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        """Have each worker plan its restore and keep the plan. Return what they found."""
        lines, infos, found = self.lines(obj), saved.node.info["workers"], Findings()
        if infos is None:  # the save has named that gap
            return None
        if len(lines) != len(infos):
            return Findings(gaps=[Gap(saved.path, f"had {len(infos)} workers, and now has {len(lines)}")])
        paths = [join(saved.path, index) for index in range(len(lines))]
        requests = (
            (part, info["place"], replace(saved.rules, alias=(WORKER, path)))
            for part, info, path in zip(saved.state, infos, paths, strict=True)
        )
        for path, reply in zip(paths, _ask(lines, "plan", requests), strict=True):
            is_lost = isinstance(reply, Failure)
            found.add(Findings(gaps=[Gap(path, reply.why)]) if is_lost else reply.moved(WORKER, path))
        return found

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        lines, infos = self.lines(obj), info["workers"] or ()
        replies = _ask(lines, "restore", (one["generators"] for one in infos)) if len(lines) == len(infos) else []
        lost = (gap for one in replies for gap in ([one.why] if isinstance(one, Failure) else map(_within, one)))
        self._lost = [Gap("", f"has a worker that was not restored: {why}") for why in lost]
        return obj

    def omissions(self, obj: Any) -> Sequence[Gap]:
        return self._lost


def _ask(lines: list[Line], function: str, arguments: Iterable[Any]) -> list[Any]:
    with children.holding(lines, _FIRST_PATIENCE) as failure:
        return [failure] * len(lines) if failure else children.call(lines, f"{_INSIDE}:{function}", arguments)


def _within(gap: Gap) -> str:
    return str(replace(gap, path=gap.path.removeprefix(f"{WORKER}.")))


class _Crew(_Workers, Facet):
    name = "crew"

    def __init__(self) -> None:
        self.channels: weakref.WeakSet[Any] = weakref.WeakSet()  # those that a capture has met

    def identity(self, obj: Any) -> Any:
        return id(self)

    def lines(self, obj: Any) -> list[Line]:
        return [line for line in children.lines() if not line.is_of_pool]

    def obstacle(self, obj: Any) -> str | None:
        is_unread = self.lines(obj) and any(map(inside.has_message, list(self.channels)))
        return "has a message that is yet to be read. Receive each reply before the pass ends" if is_unread else None


class _Channel(Handler):
    """A subclass of `Process` has attributes of its own."""

    name = "channel"
    place = Place.FIELDS
    accepts = Accepts.GAPS
    per_rank = True

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=False)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        if is_a(obj, "multiprocessing.BaseProcess"):
            own = {name: value for name, value in records.fields_of(obj).items() if name not in _OF_ANY_PROCESS}
            is_running = obj._parent_pid == os.getpid() and not obj._closed and obj.is_alive()
            is_known = not is_running or any(line.process is obj for line in children.lines())
        else:
            CREW.channels.add(obj)
            own, is_closed = {}, getattr(obj, "_reader", obj).closed
            is_known = is_closed or (bool(children.is_child or CREW.lines(obj)) and _is_of_a_pipe(obj))
        return Captured({**own, "$workers": CREW}, gaps=[] if is_known else [Gap("", _UNKNOWN)])

    def blueprint(self, obj: Any) -> None:
        return None

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        return Stray.LEAVE

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        for name in state.keys() - {"$workers"}:
            records.set_field(obj, name, state[name])
        return obj


def _is_of_a_pipe(channel: Any) -> bool:
    """Return False for a connection to an address."""
    number = os.dup(getattr(channel, "_reader", channel).fileno())
    try:
        with socket.socket(fileno=number) as end:
            return not end.getsockname() and not end.getpeername()
    except OSError:  # it is no socket
        os.close(number)
        return True


class _Pool(_Workers):
    """An executor starts its workers with its first tasks."""

    name = "pool"

    def lines(self, obj: Any) -> list[Line]:
        own = vars(obj)
        processes = own["_pool"] if "_pool" in own else (own["_processes"] or {}).values()
        return [line for line in children.lines() if line.process in list(processes)]

    def obstacle(self, obj: Any) -> str | None:
        own = vars(obj)
        if not self.lines(obj):
            is_running = own["_state"] == "RUN" if "_pool" in own else own["_processes"]
            return _UNKNOWN if is_running and not children.is_child else None
        if own.get("_maxtasksperchild") or own.get("_max_tasks_per_child"):
            return "replaces its workers after some tasks, and a restart cannot count on from there"
        is_busy = own["_cache"] if "_cache" in own else own["_pending_work_items"]
        return "has tasks under way. Collect their results before the pass ends" if is_busy else None

    def capture(self, obj: Any, scope: Scope) -> Captured:
        if not children.is_child and (scope.starts or self.lines(obj)) and "_pool" not in vars(obj):
            children.at_start_of_pool = f"{_INSIDE}:begin_late"
            is_to_fork = obj._processes == {} and obj._mp_context.get_start_method() == "fork"
            if scope.starts == is_to_fork:
                pkgutil.resolve_name(f"{_INSIDE}:begin_for_forks")(is_to_fork)
        return super().capture(obj, scope)

    def blueprint(self, obj: Any) -> None:
        return None

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        count = len(saved.node.info["workers"] or ())
        if "_pool" not in vars(obj) and obj._processes is not None and len(obj._processes) < count <= obj._max_workers:
            while len(obj._processes) < count:
                obj._spawn_process()
            obj._start_executor_manager_thread()
            for _ in range(count - obj._idle_worker_semaphore._value):
                obj._idle_worker_semaphore.release()
        return super().check(obj, saved)


CREW, CHANNEL, POOL = _Crew(), _Channel(), _Pool()
