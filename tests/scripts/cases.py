"""Draw a case: the idioms of a script, where their state lives, how savegame is used and how the run is stopped."""

import random
from dataclasses import dataclass

from tests.scripts.catalogue import IDIOMS, PARAMETERS

STEPS = 24
INEXACT_SHARE = 0.04  # of the scripts have an idiom that no checkpoint can hold

INTERFACES = ("resumable", "run", "checkpointer")
PLACES = ("module", "function", "method")  # of the loop
# How the steps are looped over. In the nested shapes a pass is an epoch, and a signal is served inside it.
NESTED = ("epochs", "epochs_in_a_function", "epochs_of_a_loader")
SHAPES = ("flat", "phases", "over_a_generator", "over_a_loader", *NESTED)
EPOCH, FIRST_PHASE = 4, 9  # steps

# A holder is where an idiom's state lives. With the first kind its lines stand in the loop. With the second they are
# a function, which the script keeps in a container. With the third they are a module.
INLINE = ("variable", "global", "attribute", "class_attribute", "dict_entry", "helper_global")
CALLABLES = ("closure", "default_argument", "partial", "bound_method", "callable_object", "function_attribute")
MODULES = ("helper_module", "imported_in_loop", "found_by_name")
CONTAINERS = ("bare", "dict", "list", "long_list", "set", "object_array", "dict_key")
WITHIN_ONE_OBJECT = ("attribute", "class_attribute", "dict_entry", *CALLABLES)
PLAIN_HOLDER = "attribute"


@dataclass(frozen=True)
class Part:
    """One idiom in a script."""

    idiom: str
    parameters: dict[str, int]
    holder: str = PLAIN_HOLDER
    container: str = "bare"

    def __str__(self):
        container = "" if self.container == "bare" else f" in {self.container}"
        return f"{self.idiom} ({self.holder}{container})"


@dataclass(frozen=True)
class Stop:
    signal: str
    step: int  # the signal comes as this pass begins


@dataclass(frozen=True)
class Case:
    seed: int
    parts: tuple[Part, ...]
    interface: str
    place: str
    is_while: bool
    every: int
    stops: tuple[Stop, ...]
    shape: str = "flat"

    def __str__(self):
        return f"{' + '.join(map(str, self.parts))} under {self.interface}, {self.shape}"

    def saved_step(self, stop):
        """Return the step of the checkpoint that SIGKILL leaves."""
        has_ended = self.shape == "phases" and stop.step >= FIRST_PHASE
        return max(stop.step - stop.step % self.every, FIRST_PHASE * has_ended)


def draw(seed):
    rng = random.Random(seed)
    interface = rng.choices(INTERFACES, [2, 2, 1])[0]
    usable = [name for name, idiom in IDIOMS.items() if interface != "checkpointer" or "outside" not in idiom.tags]
    names = rng.sample([name for name in usable if "inexact" not in IDIOMS[name].tags], rng.randint(2, 4))
    if rng.random() < INEXACT_SHARE:
        names[0] = rng.choice([name for name in usable if "inexact" in IDIOMS[name].tags])
    parts = tuple(draw_part(rng, name, interface) for name in names)
    is_while = interface == "run" and rng.random() < 0.3
    every = rng.randint(3, 6)
    place, stops = rng.choice(PLACES), draw_stops(rng, every)
    shape = "flat" if is_while or interface == "checkpointer" else rng.choice(SHAPES)
    stops = tuple(Stop("SIGTERM", stop.step) for stop in stops) if shape in NESTED else stops
    return Case(seed, parts, interface, place, is_while, every, stops, shape)


def draw_part(rng, name, interface):
    holders = WITHIN_ONE_OBJECT if interface == "checkpointer" else (*INLINE, *CALLABLES, *MODULES)
    holder = rng.choices(holders, [3 if one in ("variable", "attribute") else 1 for one in holders])[0]
    container = rng.choice(CONTAINERS) if holder in CALLABLES and rng.random() < 0.6 else "bare"
    return Part(name, draw_parameters(rng), holder, container)


def draw_parameters(rng):
    return {name: rng.randint(*bounds) for name, bounds in PARAMETERS.items()}


def draw_stops(rng, every):
    kind = rng.choice(["SIGKILL", "SIGTERM", "twice"])
    if kind != "twice":
        return (Stop(kind, rng.randint(every, STEPS - 6)),)
    first = rng.randint(every, 11)
    second = rng.randint(first + every + 1, STEPS - 4)  # so the second process has a checkpoint of its own
    return tuple(Stop(rng.choice(["SIGKILL", "SIGKILL", "SIGTERM"]), step) for step in (first, second))


def alone(name):
    """Return the plainest case that has this idiom."""
    part = Part(name, draw_parameters(random.Random(name)), "variable")
    return Case(0, (part,), "resumable", "module", False, 100, (Stop("SIGTERM", 10),))
