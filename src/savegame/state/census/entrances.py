"""Where a census begins: at all that the capture of the start stopped at, and in the program around the items.

A *lens* shows what an object holds (`lenses.py`). *Extras* are what training has done to an object beyond its own state
(`state/capturing/extras.py`). A *facet* is one side of a live object, saved on its own (`state/kinds/base.py`). A
*journal* records a simulator's calls, for a replay (`state/kinds/simulators/journal.py`). A capture's *stops* are the
objects that it did not go into.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from savegame.arrays import is_array, leaf_of
from savegame.format.paths import join, matches
from savegame.state import items, kinds
from savegame.state.capturing import holders
from savegame.state.capturing.capture import Capture
from savegame.state.census import displays, environment, figures, lenses, logging_setup, ordering, switches, threads
from savegame.state.census.register import Mode, Names
from savegame.state.census.sorts import Role, sort_of
from savegame.state.census.survey import Survey, has_slots, is_batches
from savegame.state.census.wiring import Wiring
from savegame.state.kinds import envs, modules, optimizers, outputs
from savegame.state.kinds.base import Facet, Handler, has_state_dict
from savegame.state.kinds.envs import layers
from savegame.state.kinds.modules import is_lazy
from savegame.state.objects import bytecode, frames, records, territory
from savegame.state.objects.gradients import may_be_trained
from savegame.state.objects.lineage import package
from savegame.state.objects.sharded import is_sharded
from savegame.state.objects.territory import Owner


@dataclass
class Surroundings:
    """What a loop or an adapter knows of the program around its items. With these, the census takes in all of it."""

    used: dict[str, Any] = field(default_factory=dict)  # code that the loop uses, by label
    covered: dict[int, set[str]] = field(default_factory=dict)  # see `Survey`
    excluded: list[Any] = field(default_factory=list)  # objects that stay as the script sets them up
    own_packages: tuple[str, ...] = ()
    of_framework: list[Any] | None = None  # objects that lead to the framework which runs the loop
    framework: tuple[str, ...] = ()  # see `Wiring`
    hooks: tuple[type, ...] = ()  # see `Wiring`
    env: str | None = None  # the item that holds the framework's env
    parts: dict[str, Any] = field(default_factory=dict)  # by path: those of the items that only the script replaces


class Surrounded(dict[str, Any]):
    """A `state` that comes with its surroundings. A found loop adds its `Phase`, and an adapter a `LaterCall`."""

    def __init__(
        self, state: Mapping[str, Any], look_around: Callable[[], Surroundings], phase: Any = None, later: Any = None
    ) -> None:
        super().__init__(state)
        self.look_around, self.phase, self.later = look_around, phase, later


@dataclass
class Stops:
    """Where the capture of the start stopped. It refers to the objects with handlers by their nodes, to hold none."""

    live: list[tuple[str, Any, bool]]  # code, outputs and gaps, each with its path and whether a handler answers for it
    handled: list[tuple[str, int, Handler]]
    layers: list[tuple[str, Any]]  # of envs, as facets
    covered: list[tuple[int, set[str]]]  # the `id` of an object, and its attributes that an item looks after
    classes: list[type]
    classes_of_layers: list[type]
    stored: set[Any]  # the `identity` of each array that some `state_dict` gave
    vouched: list[str]  # the paths at which the user says what the state is, with `Ring` or `inexact`
    has_simulators: bool  # that are replayed, here or perhaps in workers
    trainable: list[tuple[str, int]]  # the path and the node of each bare tensor that may get hooks

    @classmethod
    def of(cls, capture: Capture) -> Stops:
        walked, graph = capture.walked, capture.graph
        live, in_sets = [], dict[int, list[Any]]()
        for node in graph.nodes_of("keep"):
            holder, value = graph.parent(node.number), walked.value(node.number)
            if holder is not None and graph.table_of(holder).type in ("set", "frozenset"):
                in_sets.setdefault(holder, []).append(value)
            else:
                live.append((node.path, value, "gap" in node.info))
        for holder, members in in_sets.items():
            live += (
                (join(graph.path(holder), at), one, False) for at, one in enumerate(ordering.in_stable_order(members))
            )
        objects = [(graph.path(node), node, met) for node, met in capture.contexts.objects.items()]
        wrappers = ((cell, one) for cell, one in walked.notes.wrappers if isinstance(one, items.Ring | items.Inexact))
        attrs = (met.value for _, _, met in objects if isinstance(met.value, items.Attrs))
        bare = walked.nodes_of([id(one) for one in walked.notes.tensors if may_be_trained(one) and one.is_leaf])
        return cls(
            live,
            [(path, node, met.handler) for path, node, met in objects if not isinstance(met.handler, Facet)],
            [(path, met.handler) for path, _, met in objects if met.handler.name == "layer" and not met.scope.lasting],
            [(id(one.target), one.looks_after()) for one in attrs],
            list(walked.notes.classes.values()),
            [met.handler.class_of(met.value) for _, _, met in objects if met.handler.name == "layer"],
            {leaf.identity() for leaf, _, scope in capture.storage.leaves() if scope.private and leaf.nbytes},
            [graph.path(walked.node(cell)) for cell, _ in wrappers],
            any(met.handler.name in ("journal", "workers") for _, _, met in objects),
            [(graph.path(node), node) for node in bare.tolist() if node >= 0],
        )


def enter_items(survey: Survey, stops: Stops, objects: Any, wiring: Wiring, mode: Mode, env: str | None) -> None:
    """Start the survey from what the items hold.

    `objects` has the live object of each node. `env` is the path of a simulator that is none of Gymnasium's.
    """
    if Mode.NAMED not in mode:
        for holder, names in stops.covered:
            survey.cover(holder, names)
        for path, node, handler in stops.handled:
            if id(objects[node]) not in wiring.claimed or handler is modules.MODULE:
                _enter_object(survey, path, objects[node], handler, stops, is_env=bool(env and matches(path, env)))
        for path, node in stops.trainable:
            survey.enter(path, objects[node], Mode.USED | Mode.VOUCHED, lenses.TENSOR)
        for path, facet in stops.layers:
            _enter_layer(survey, path, facet.layer)
        for cls in stops.classes:
            survey.add("", cls, mode)
    for path, value, is_gap in stops.live:
        survey.add(path, value, mode | Mode.VOUCHED if is_gap else mode)


def _enter_object(survey: Survey, path: str, value: Any, handler: Handler, stops: Stops, *, is_env: bool) -> None:
    is_vouched = any(f"{path}.".startswith(f"{one}.") for one in stops.vouched)
    if handler is modules.MODULE:
        _enter_module(survey, path, value, stops)
    elif handler is optimizers.OPTIMIZER:
        if holders.declares_state(value):
            _enter_declaring(survey, path, value, frozenset(holders.wiring_of(value)))
    elif handler is envs.SPACE:
        _enter_space(survey, path, value)
    elif handler.name == "tensor":
        survey.enter(path, value, Mode.USED, lenses.TENSOR if has_slots(value) else None)
    elif is_batches(value):
        survey.add_batches(path, value, Mode.USED)
    elif handler is not kinds.STATE_DICT or package(type(value)) == "savegame":
        return
    elif package(type(value)) == "torch" or is_vouched or outputs.hides_state(value):
        survey.pass_through(records.fields_of(value).values(), Mode.USED)
    else:
        _enter_declaring(survey, path, value, frozenset(), is_env=is_env)


def _enter_declaring(survey: Survey, path: str, value: Any, but: frozenset[str], *, is_env: bool = False) -> None:
    """Enter an object that has a `state_dict`.

    An env's `state_dict` is the way to save its simulator, so it answers for all of that.
    """
    if id(value) not in survey.register.index:
        survey.register.declaring.add(len(survey.objects))
        mode = Mode.USED | Mode.DECLARED | (Mode.VOUCHED if is_env else 0)
        survey.enter(path, value, mode, lenses.FIELDS, Names(but=but))


def _enter_module(survey: Survey, path: str, root: Any, stops: Stops) -> None:
    """Enter a module's hooks and classes, and the tensors that its `state_dict` omits. Extras have its attributes."""
    may_omit = modules.has_own_saver(root)
    for prefix, module in holders.holders_of(root).items():
        label = join(path, prefix)
        survey.add_hooks(label, module, Mode.USED)
        survey.add("", type(module), Mode.USED)
        if left := holders.left_out_of(module):
            survey.enter(label, module, Mode.USED, lenses.FIELDS, Names(set(left)))
        for slot, name, tensor in holders.in_slots(module):
            if (
                may_omit
                and slot != "_modules"
                and is_array(tensor)
                and not is_sharded(tensor)
                and not is_lazy(tensor)
                and leaf_of(tensor.detach()).identity() not in stops.stored
            ):
                survey.add_despite_state(join(label, name), tensor, Mode.USED | Mode.DECLARED)
            elif slot == "_parameters" and has_slots(tensor):
                survey.enter(join(label, name), tensor, Mode.USED | Mode.VOUCHED, lenses.TENSOR)


def _enter_layer(survey: Survey, path: str, layer: Any) -> None:
    spaces = {name: one for name, one in vars(layer).items() if layers.is_declared_space(name, one)}
    for name, space in spaces.items():
        _enter_space(survey, join(path, name), space)
        survey.kept.append(space)
    if has_state_dict(layer) and not items.registered(type(layer)):
        _enter_declaring(
            survey, path, layer, layers.not_state(type(layer)) | {"_np_random", "_np_random_seed"}, is_env=True
        )
    elif spaces and not layers.holds_envs(layer):
        survey.enter(path, layer, Mode.USED, lenses.ATTRIBUTES, Names(set(spaces)))


def _enter_space(survey: Survey, path: str, space: Any) -> None:
    for number, one in enumerate(layers.subspaces(space)):
        label = f"{path}.{number}" if number else path
        survey.enter(label, one, Mode(0), lenses.of_instance(type(one)), Names(but=frozenset(["_np_random"])))


def users_frames(own_packages: tuple[str, ...]) -> list[types.FrameType]:
    running = territory.frames_from(sys._getframe(1))
    return [frame for frame in running if territory.owner_of(frame.f_globals, own_packages) is Owner.USER]


def of_framework(surroundings: Surroundings) -> Iterator[Any]:
    """Yield what leads to a framework's objects: what its adapter names, and the variables of its running functions."""
    yield from surroundings.of_framework or ()
    for frame in territory.frames_from(sys._getframe(1)):
        if territory.owner_of(frame.f_globals) is Owner.USER:
            return
        if not territory.name_of(frame.f_globals).startswith("savegame."):
            yield from frame.f_locals.values()


def enter_program(survey: Survey, surroundings: Surroundings) -> None:
    """Add what the loop's code does not lead to. A library may yet find it by name, or hold it in a registry."""
    mode, running = Mode(0), users_frames(surroundings.own_packages)
    for namespace in territory.users_modules():
        if territory.name_of(namespace) != "__main__":
            survey.add_globals(namespace, None, mode)
        elif "get_ipython" not in namespace:  # a notebook's variables belong to other cells
            survey.add_globals(namespace, [name for name, one in list(namespace.items()) if _is_users_code(one)], mode)
    for frame in running[1:] if surroundings.of_framework is None else running:
        for name, value in _locals_of(frame).items():
            if _is_users_code(value):
                survey.add(f"{frame.f_code.co_name}.{name}", value, mode)


def _is_users_code(value: Any) -> bool:
    """Return True if it may bring code along. Other values are dead unless some function names them."""
    role = sort_of(type(value), value).role
    return role in (Role.FUNCTION, Role.CLASS, Role.HOLDER) or territory.is_users(type(value).__module__)


def enter_threads(survey: Survey, is_wanted: Callable[[Any], bool]) -> None:
    for frame in threads.frames_of(is_wanted):
        code, namespace = frame.f_code, frame.f_globals
        survey.add_code(code, namespace)
        survey.add_globals(namespace, bytecode.globals_of(code), Mode(0))
        for name, value in threads.live_variables(frame).items():
            survey.add(f"{code.co_name}.{name}", value, Mode(0))


def enter_environment(survey: Survey) -> None:
    """Add what belongs to the process. Call it once the survey has all that the loop uses."""
    survey.enter("os.environ", environment.watched(), Mode.USED, environment.LENS)
    roots: list[tuple[str, Any, lenses.Lens]] = [(*pair, switches.LENS) for pair in switches.panels(survey.words)]
    roots.append((figures.LABEL, figures.Figures(survey.objects), figures.LENS))
    if not logging_setup.WORDS.isdisjoint(survey.words):
        held = (
            one for one, mode in zip(survey.objects, survey.register.modes, strict=True) if Mode.LIBRARY not in mode
        )
        named = logging_setup.names_in((code for code, _ in survey.codes.values()), held)
        roots.append(("logging", logging_setup.LoggingSetup(named), logging_setup.LENS))
    if "cache_info" in survey.words or any("cache_info" in bytecode.words_in(one.f_code) for one in users_frames(())):
        spots = (spot for spot, lens in enumerate(survey.register.lenses) if lens is lenses.CACHE)
        panel = switches.of_caches({survey.register.label(spot): survey.objects[spot] for spot in spots})
        roots.append(("cache_info", panel, switches.LENS))
    if shown := {survey.register.label(spot): switch for spot, switch in displays.switches_of(survey.objects)}:
        roots.append(("displays", switches.Panel(shown, survey.words), switches.LENS))
    for label, root, lens in roots:
        survey.kept.append(root)
        survey.enter(label, root, Mode(0), lens)


def name_variables(survey: Survey, frame: types.FrameType) -> None:
    """Give labels to the variables of the code that runs the loop, which may put them into `state` later on."""
    named = sorted(bytecode.globals_of(frame.f_code) & frame.f_globals.keys())
    for name, value in ({name: frame.f_globals[name] for name in named} | _locals_of(frame)).items():
        survey.add(f"${name}", value, Mode.NAMED)


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    return frames.variables_of(frame) if frames.local_names(frame) else {}
