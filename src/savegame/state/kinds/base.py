"""What a kind is. A class's *kind* says how its objects are saved; a *handler* is a kind with code of its own.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *blueprint* has the
attributes from which an object that training made is built anew. A *facet* is one side of a live object, saved on its
own. A *journal* records a simulator's calls, for a replay (`state/kinds/simulators/journal.py`).
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from savegame.format.graph import Node
from savegame.format.manifest import Gap
from savegame.saved.source import Source
from savegame.snapshot.sources import Group
from savegame.state import items
from savegame.state.findings import Findings, Rules
from savegame.state.kinds import outputs
from savegame.state.objects import frames, records
from savegame.state.objects.lineage import class_name, lineage, member, package, per_class

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()


class Accepts(enum.IntEnum):
    """What may lie below an object without making the save fail. The highest on the way from the item counts."""

    DATA = 0  # as in a dict that the user gives as an item
    CODE = 1  # functions, classes and files too, which stay live
    GAPS = 2  # anything. What cannot be saved makes the resume inexact.


@dataclass(eq=False)
class Kind:
    """`form` names a function of `forms.py`, which stores objects of this kind a whole list at a time."""

    form: str
    accepts: Accepts = Accepts.DATA
    role: str | None = None  # `Group.health` of the JAX arrays below it
    frozen: bool = False  # training replaces such objects, and never edits them
    reason: str | None = None  # why it cannot be saved, for the form "unknown"
    refine: Callable[[Any], Kind] | None = None  # gives an object's kind, where the class alone does not tell


class Place(enum.Enum):
    """How the values below an object are restored."""

    FIXED = enum.auto()  # nothing can be assigned here: only in place will do
    LOOSE = enum.auto()  # in place where that is right, by assignment otherwise
    FIELDS = enum.auto()  # a new dict of LOOSE values, which the handler assigns by name
    COPY = enum.auto()  # a new tree for `load_state_dict`, which borrows only the large live arrays
    SLOTS = enum.auto()  # a new tree that borrows every live array that fits
    WEIGHTS = enum.auto()  # a new tree of exactly the live tensors


PRIVATE = (Place.COPY, Place.SLOTS, Place.WEIGHTS)  # the object decides where such values end up


class Scope(NamedTuple):
    """What holds for all values below some object, in a capture."""

    private: bool = False  # a restore does not assign them: see PRIVATE
    opaque: bool = False  # a handler made them up, and only it knows what they mean
    in_env: bool = False
    lasting: bool = False  # of an env, only what still holds when the episode under way is lost
    starts: bool = False  # this capture is the start of the loop
    notes_files: bool = False  # a restart can map a file again, where `load` has only what is in the checkpoint
    in_blueprint: bool = False  # they are there so that an object which training made can be built anew
    in_census: bool = False  # only the census leads to them
    repeats: bool = False  # a `state_dict` may have stored their arrays already, so they get no file of their own
    group: Group | None = None  # the file of the arrays here, if a handler chose one
    plain: frozenset[int] = frozenset()  # the `id` of each class that goes by its attributes, despite a `state_dict`
    budget: Any = None  # for the journals of simulators. Without one, no call is recorded.


class Stray(enum.Enum):
    """What becomes of a field that only the checkpoint, or only the live object, has."""

    FOLLOW = enum.auto()  # the checkpoint: it is assigned, or deleted
    LEAVE = enum.auto()
    REFUSE = enum.auto()


class Shortfall(Gap):
    """A gap inside an env that its handler makes up for, so that the rest of the env is saved as usual."""


class Replay(Protocol):
    """A restore that runs the object's own code, and so changes whatever that code changes."""

    def run(self) -> None:
        """Run the replay. This is called before anything else is restored."""

    def finish(self) -> str | None:
        """Finish the replay, after all else is restored. Return why the object is not as it was, if it is not."""


class Captured(NamedTuple):
    """What a handler saves of one object. All paths are below the object."""

    state: Any
    info: dict[str, Any] | None = None  # JSON that the handler needs beside the state; `Checkpoint.load` omits it
    group: Group | None = None  # the capture names it
    gaps: Sequence[Gap] = ()
    code: dict[str, Any] | None = None  # functions that it holds beside its state


class Saved(NamedTuple):
    """What a handler is shown of a saved object before the restore."""

    node: Node
    path: str
    source: Source
    rules: Rules
    state: Any = None  # only for a handler with `reads_first`


class Handler(Kind):
    """Handles everything with `state_dict` and `load_state_dict`, and is the base of the other handlers."""

    form = "object"
    name = "state_dict"
    place = Place.COPY
    also_takes: tuple[str, ...] = ()  # the names of other handlers, whose saved states it can restore
    builds = False  # its objects are values, which may come and go, and `builder` makes them from their state
    strict = False  # its state must be saved whole, whatever the objects above it accept
    complete = False  # it has all variables of the loop, so one that is unreadable stands for no other
    per_rank = False  # each rank has its own of these
    lends_memory = False  # the program may hold views of the arrays that `memory` gives
    reads_first = False  # `check` needs the saved state
    is_code = False  # its objects load as None, and one that cannot be built is a gap
    is_output = False  # it is built only for a log of the run, and otherwise stays the script's
    turn = 0  # above 0, it is restored after the rest of its item, in the order of turns

    def __init__(self) -> None:
        """Take no arguments: a handler's traits are attributes of its class."""

    def __repr__(self) -> str:
        return f"<handler {self.name}>"

    def scope(self, outer: Scope) -> Scope:
        """Return the scope of its state."""
        return outer._replace(private=True)

    def identity(self, obj: Any) -> Any:
        """Return a key that is equal for objects which are saved as one, or None to save it wherever it is met."""
        return id(obj)

    def members(self, obj: Any) -> Iterable[tuple[str, Any]]:
        """Yield what it holds out of a capture's sight and others may come to refer to, by path."""
        return ()

    def constants(self, obj: Any, path: str) -> Iterable[tuple[str, Any]]:
        """Yield what its code can reach by name, and it may come to refer to without owning it."""
        return ()

    def memory(self, obj: Any) -> dict[str, Any]:
        """Return by name the NumPy arrays that show its native memory, of which its state has only copies."""
        return {}

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(obj.state_dict())

    def class_of(self, obj: Any) -> type:
        return type(obj)

    def class_name(self, obj: Any) -> str:
        return class_name(self.class_of(obj))

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        """Return the attributes from which an object that training made is built anew, or None if it cannot be."""
        is_buildable = outputs.is_plain_class(type(obj)) and package(type(obj)) != "savegame"
        return records.fields_of(obj) if is_buildable else None

    def built(self, obj: Any) -> None:
        """Do what the constructor would have done beyond setting the attributes of the blueprint."""

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        """Return what makes an object from its state. `live` is the value in its place, which lends the rest."""
        return None

    def blank(self) -> Any:
        """Return an empty object to restore into, for a kind whose objects may lie inside their own state."""
        return MISSING

    def live_state(self, obj: Any, saved: Saved) -> Any:
        """Return what the saved state is lined up with. MISSING has it read into new memory."""
        return self.capture(obj, Scope()).state

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        """Return why the saved object does not fit, and what else a restore into `obj` should report."""
        return None

    def only_saved(self, obj: Any, name: Any) -> Stray:
        """Decide on a field that the live object lacks. It is for `Place.FIELDS`, as is the next."""
        return Stray.FOLLOW

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        return Stray.REFUSE

    def replay(self, obj: Any, saved: Saved) -> Replay | None:
        """Plan a replay, for an object that is restored by one."""
        return None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        """Return the restored object, which is `obj` unless the handler builds new ones."""
        obj.load_state_dict(state)
        return obj

    def omissions(self, obj: Any) -> Sequence[Gap]:
        """Return what the last `restore` could not put back, by paths below the object."""
        return ()


class Facet(Handler):
    """One side of some live object, made afresh for each capture. It is its own handler."""

    def identity(self, obj: Any) -> Any:
        return None


class RegisteredHandler(Handler):
    name = "registered"

    def __init__(self, entry: items.Registered) -> None:
        self.entry = entry
        self.builds = not entry.in_place

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(self.entry.save(obj))

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        return self.entry.load if self.builds else None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if not self.entry.in_place:
            return self.entry.load(state)
        result = self.entry.load(obj, state)
        return result if isinstance(result, self.entry.cls) else obj


class AttrsHandler(Facet):
    name = "attrs"
    place = Place.FIELDS
    accepts = Accepts.CODE

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=False)

    def capture(self, obj: items.Attrs, scope: Scope) -> Captured:
        return Captured(obj.read())

    def class_of(self, obj: items.Attrs) -> type:
        return dict if isinstance(obj.target, frames.FunctionVariables) else type(obj.target)

    def only_saved(self, obj: items.Attrs, name: Any) -> Stray:
        """Decide on an attribute that only the checkpoint has.

        Attributes may be created as training goes on; named ones are exactly those named.
        """
        return Stray.REFUSE if obj.names else Stray.FOLLOW

    def restore(self, obj: items.Attrs, state: Any, info: dict[str, Any]) -> Any:
        current = obj.read()
        for name, value in state.items():
            if value is not current.get(name, MISSING):
                obj.write(name, value)
        return obj


PROTOCOL = ("state_dict", "load_state_dict")


def has_state_dict(value: Any) -> bool:
    """Look at the class and the instance only, since wrappers forward unknown attributes to what they wrap."""
    cls = type(value)
    own = {} if issubclass(cls, type | tuple) else records.dict_of(value)
    if PROTOCOL[0] not in own and member(cls, PROTOCOL[0]) is None:
        return False
    return all(callable(own.get(name)) or is_method_of(cls, name) for name in PROTOCOL)


def is_method_of(cls: type, name: str) -> bool:
    found = member(cls, name)
    return (callable(found) or isinstance(found, classmethod | staticmethod)) and not is_hollow_optimizer(cls)


@per_class
def is_hollow_optimizer(cls: type) -> bool:
    """Return True for a wrapper that inherits torch's `state_dict`, and skips the constructor which that needs."""
    if "torch.Optimizer" not in lineage(cls) or package(cls) == "torch":
        return False
    is_inherited = getattr(member(cls, PROTOCOL[0]), "__module__", "").startswith("torch.")
    code = getattr(member(cls, "__init__"), "__code__", None)
    is_own = not getattr(member(cls, "__init__"), "__module__", "").startswith("torch.")
    return is_inherited and is_own and code is not None and "__init__" not in code.co_names
