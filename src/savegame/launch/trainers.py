"""Notices when a script leaves training to a framework, by wrapping the method that trains as its class is imported."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from savegame.discovery.orders import Orders
from savegame.discovery.signs import FRAMEWORKS, Framework
from savegame.launch import adapters
from savegame.launch.importer import Patch
from savegame.launch.stages import Stages, say


class Trainers:
    """Gives each trainer its adapter. One that is called from a loop that is being saved is that loop's state."""

    def __init__(self, orders: Orders, stages: Stages) -> None:
        self._orders, self._stages = orders, stages
        self._wrappers = weakref.WeakSet[Callable[..., Any]]()
        self._directories = weakref.WeakKeyDictionary[Any, str]()  # by trainer, for those that go on at each call

    def patches(self) -> dict[str, Patch]:
        """Return what is to be done with each framework's module, by its name."""
        places = ((framework, place.partition(":")) for framework in FRAMEWORKS for place in framework.classes)
        return {module: functools.partial(self._patch, framework, name) for framework, (module, _, name) in places}

    def _patch(self, framework: Framework, name: str, module: types.ModuleType) -> None:
        """Wrap the method in a class and in all its subclasses, so that the script's outermost call is met first."""
        base = getattr(module, name)
        earlier = vars(base).get("__init_subclass__")

        def init_subclass(cls: Any, /, **options: Any) -> None:
            (earlier.__get__(None, cls) if earlier else super(base, cls).__init_subclass__)(**options)
            self._wrap(framework, cls)

        base.__init_subclass__ = classmethod(init_subclass)
        classes = [base]
        for cls in classes:
            self._wrap(framework, cls)
            classes += cls.__subclasses__()

    def _wrap(self, framework: Framework, cls: type) -> None:
        method = getattr(cls, framework.entry)
        if not isinstance(method, types.FunctionType) or method in self._wrappers:
            return

        @functools.wraps(method)
        def train(trainer: Any, /, *arguments: Any, **options: Any) -> Any:
            call = adapters.TrainingCall(method, trainer, arguments, options)
            return self._train(framework, call) if self._stages.can_begin() else call.run()

        self._wrappers.add(train)
        setattr(cls, framework.entry, train)

    def _train(self, framework: Framework, call: adapters.TrainingCall) -> Any:
        way = adapters.WAYS[framework.adapter]
        if not way.takes(call):
            return call.run()
        directory = self._directories.get(call.trainer) if way.goes_on else None
        is_first = directory is None
        if directory is None:
            directory = self._stages.begin()
            where = "" if directory == self._stages.job() else f", which is saved in {directory}"
            say(f"the training is {framework.title}'s {type(call.trainer).__name__}.{framework.entry}(){where}")
        if way.goes_on:
            self._directories[call.trainer] = directory
        with self._stages.training():
            return way.train(call, adapters.Stage(directory, self._orders, is_first))
