"""Plans the restore of the item that training.py saves."""

from __future__ import annotations

from typing import Any

from savegame.arrays import is_tensor
from savegame.format import nodes
from savegame.format.manifest import TRAINING_ITEM, Gap
from savegame.format.nodes import Node
from savegame.state import gradients, training
from savegame.state.context import Action, At, Context
from savegame.state.handlers.base import MISSING, Place
from savegame.state.handlers.modules import Submodules, is_lazy
from savegame.state.planner import NEW, plan_referred, planner_of
from savegame.state.sharded import is_sharded
from savegame.state.training import CLASS, FLAG, Attribute


class TrainingPlan:
    """Make it once all modules are planned. It goes by their paths, so it follows them to their twins."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._actions: list[Action] = []
        self._info = training.empty_info()
        self._attributes: dict[str, Node] = {}
        self._gradients: dict[str, Action] = {}
        self._flags: dict[str, bool] = {}
        self._roots: dict[str, Any] = {}  # modules and optimizers, by path
        self._replaced: set[int] = set()  # the `id` of each submodule that is of another class than the saved one
        self._submodules: dict[str, dict[str, Any]] = {}
        if TRAINING_ITEM not in context.source.items:
            return
        self._planner = planner_of(context, TRAINING_ITEM)
        tree = self._planner.item.tree
        saved = {name: dict(nodes.children(inner) or ()) for name, inner in nodes.children(tree) or ()}
        self._info, self._attributes = tree["info"], saved["attributes"]
        self._changed = set(self._info["changed"])
        shapes = context.start.shapes.get(TRAINING_ITEM)
        self._resized = dict(shapes.differences(self._planner.item.arrays)) if shapes else {}
        for path, node in self._attributes.items():
            if path.endswith(f".{FLAG}") and type(node) is bool:
                self._flags[path] = node
            elif (found := self._find(path)) is not None and not context.is_skipped(path):
                if not self._is_of_another_class(path.rpartition(".")[0], found[0].owner):
                    self._attribute(path, node, *found)
        if saved["parameters"]:
            self._strays(saved["parameters"])
        for path, node in saved["gradients"].items():
            if not context.is_skipped(path):
                self._gradients[path] = self._planner.plan(node, MISSING, path, NEW)
        for gap in self._planner.item.gaps:
            context.findings.gaps += [gap] * (not context.is_skipped(gap.path))

    def _strays(self, saved: dict[str, Node]) -> None:
        """The parameters that only an optimizer held."""
        context = self._context
        in_modules = {id(one) for _, module in context.modules for one in module.parameters()}
        for root_path, optimizer, _ in context.optimizers:
            for path, parameter in training.stepped_by(optimizer, root_path):
                if path not in saved or context.is_skipped(path):
                    continue
                if id(parameter) in in_modules:
                    context.problem(path, "saved for a parameter that no module held, live for one of a module")
                else:
                    self._planner.plan(saved[path], parameter, path, At(Place.FIXED))

    def _is_of_another_class(self, path: str, module: Any) -> bool:
        """Whether training had put another kind of module here than the live one."""
        return bool(self._info["classes"].get(f"{path}.{CLASS}") not in (None, type(module).__qualname__))

    def _find(self, path: str) -> tuple[Attribute, dict[str, training.Baseline], str] | None:
        """The live attribute at this path, the baselines of its module, and its path below that."""
        context = self._context
        if len(self._roots) < len(context.modules) + len(context.optimizers):
            self._roots = {found[0]: found[1] for found in (*context.modules, *context.optimizers)}
        root_path = path
        while (root_path := root_path.rpartition(".")[0]) and root_path not in self._roots:
            pass
        if not root_path:
            return None
        root, below = self._roots[root_path], path[len(root_path) + 1 :]
        if root_path not in self._submodules:
            self._submodules[root_path] = Submodules(root).by_name if training.is_module(root) else {"": root}
        prefix, _, name = below.rpartition(".")
        if (owner := self._submodules[root_path].get(prefix)) is None:
            return None
        value = buffers[name] if name in (buffers := training.buffers_of(owner)) else vars(owner).get(name, MISSING)
        known = context.start.baselines.setdefault(context.start.home_of(root, root_path), {})
        return Attribute(owner, name, value), known, below

    def _attribute(
        self, path: str, node: Node, live: Attribute, known: dict[str, training.Baseline], below: str
    ) -> None:
        context, first, before = self._context, self._info["first"].get(path), known.get(below)
        is_changed = path in self._changed or bool(self._planner.item.far) or self._planner.digest(node) != first
        if not is_changed:
            is_edited = before is None or before.digest != first
            context.findings.edited += [path] * is_edited
            if is_edited or context.start.is_now:
                return
        elif self._is_resized_by_script(path, node):
            return
        known_problems, known_actions = len(context.findings.problems), len(context.first_actions)
        value = self._planner.plan(node, live.value, path, At(Place.LOOSE))
        plan_referred(context)
        if problems := context.findings.problems[known_problems:]:  # no reason to refuse the weights
            del context.findings.problems[known_problems:], context.first_actions[known_actions:]
            context.findings.gaps += [Gap(path, f"cannot be restored: {problems[0][1]}")] * is_changed
            return

        def apply() -> None:
            _assign(live._replace(value=value()), is_buffer=path in self._info["buffers"])
            # It stays changed, whatever it was when this process took its baselines.
            if first is None:
                known.pop(below, None)
            elif before is not None:
                before.digest = first

        self._actions.append(apply)

    def _is_resized_by_script(self, path: str, node: Node) -> bool:
        """Whether an array that training changed, but never resized, now begins with another shape."""
        if not self._resized:
            return False
        found = (self._planner.item.arrays[index].name for index in sorted(nodes.arrays_in(node)))
        problem = next((self._resized[name] for name in found if name in self._resized), None)
        if problem and not self._context.keeps(path):
            self._context.problem(path, problem)
        return problem is not None

    def apply(self) -> None:
        for action in self._actions:
            action()
        context, tensors = self._context, ((path, action()) for path, action in self._context.tensors)
        spent, deleted = set(self._info["spent"]), set(self._info["deleted"])
        leaves = [(path, one) for path, one in tensors if is_tensor(one) and one.is_leaf]
        unused = set(self._info["no_gradient"])
        for root_path, root in (*context.modules, *(found[:2] for found in context.optimizers), *leaves):
            known = context.start.baselines.get(context.start.home_of(root, root_path), {})
            for below, attribute in list(training.attributes_of(root)):
                path = f"{root_path}.{below}"
                if (context.skip and context.is_skipped(path)) or id(attribute.owner) in self._replaced:
                    continue
                if attribute.name is CLASS:
                    self._compare_class(path, attribute, known.get(below))
                    continue
                self._settle(path, attribute, known.get(below), path in deleted, is_known=bool(known))
                if attribute.name is FLAG and attribute.owner.is_leaf:
                    path = training.gradient_path(path)
                    self._gradient(path, attribute.owner, is_spent=root_path in spent and path not in unused)
            if not context.start.is_now:
                self._undelete(root_path, root, known, deleted)

    def _compare_class(self, path: str, live: Attribute, before: training.Baseline | None) -> None:
        saved = self._info["classes"].get(path, (before or live).value.__qualname__)
        if saved != live.value.__qualname__:
            self._replaced.add(id(live.owner))
            reason = f"was a {saved}, and is a {live.value.__qualname__}. Build the one that was saved before resume()"
            self._context.findings.gaps.append(Gap(path.removesuffix(f".{CLASS}"), reason))

    def _undelete(self, root_path: str, root: Any, known: dict[str, training.Baseline], deleted: set[str]) -> None:
        """Put back the constants that training has deleted since the checkpoint."""
        for below in known.keys() - dict(training.attributes_of(root)).keys():
            path, value = f"{root_path}.{below}", known[below].value
            if value is MISSING or training.is_output(value) or path in deleted or self._context.is_skipped(path):
                continue
            if (found := self._find(path)) is not None and id(found[0].owner) not in self._replaced:
                _assign(found[0]._replace(value=value))

    def _settle(
        self, path: str, live: Attribute, before: training.Baseline | None, deleted: bool, is_known: bool
    ) -> None:
        """Set a flag, and undo what training has changed since a checkpoint that it had not changed by then."""
        if path in self._flags:
            _assign(live._replace(value=self._flags[path]))
            if before is not None:
                before.digest = self._info["first"].get(path)
        elif deleted:
            _assign(live._replace(value=MISSING))
        elif self._context.start.is_now or path in self._attributes or not is_known:
            return
        elif before is None and live.name is not FLAG and not training.is_output(live.value):
            _assign(live._replace(value=MISSING))
        elif before is not None and before.value is not MISSING:
            _assign(live._replace(value=before.value))

    def _gradient(self, path: str, parameter: Any, *, is_spent: bool) -> None:
        if path in self._gradients:
            gradients.put(parameter, self._gradients[path]())
        elif not is_spent:
            parameter.grad = None
        elif parameter.requires_grad and not is_sharded(parameter) and not is_lazy(parameter):
            gradients.zero(parameter)


def _assign(attribute: Attribute, *, is_buffer: bool = False) -> None:
    owner, name, value = attribute
    if name is FLAG:
        if owner.requires_grad != value:
            owner.requires_grad_(value)
        return
    is_buffer = is_buffer or name in training.buffers_of(owner)
    place = owner._buffers if is_buffer else vars(owner)
    if value is MISSING:
        place.pop(name, None)
        return
    place[name] = value
    if is_buffer:
        owner._non_persistent_buffers_set.add(name)
        vars(owner).pop(name, None)
