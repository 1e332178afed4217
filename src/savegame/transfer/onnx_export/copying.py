"""A private copy of a module, so that an export changes nothing that training uses."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from savegame.arrays import import_torch
from savegame.errors import UnsupportedValueError
from savegame.state.kinds.modules import Submodules, is_lazy


def cpu_copy(value: Any, modules: list[Any], memo: dict[int, Any]) -> Any:
    """Deep-copy `value`, with its `modules` on the CPU, in evaluation mode and free of torch.compile and DDP.

    `memo` gets the copy of each object, by the original's id.
    """
    torch = import_torch()

    class Detaching(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        """A mode in which deepcopy detaches tensors.

        It would refuse one with a gradient function, such as the hidden state that a training step left.
        """

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.Tensor.__deepcopy__:
                return args[0].detach().to("cpu", copy=True)
            return function(*args, **(kwargs or {}))

    try:
        for parameter in (parameter for module in modules for parameter in module.parameters()):
            if type(parameter.data).__name__ == "DTensor":
                raise TypeError("it is sharded. Pass an unsharded module of the same architecture")
            if not is_lazy(parameter):
                memo[id(parameter)] = torch.nn.Parameter(parameter.detach().to("cpu", copy=True), False)
        with Detaching():
            for module in modules:
                layers = Submodules(module)
                for name, layer in reversed(list(module.named_modules())):  # the innermost first
                    wrapped = layers.by_name[layers.plain(name)]
                    if wrapped is not layer:
                        memo[id(layer)] = copy.deepcopy(wrapped, memo)
            copied = copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UnsupportedValueError(f"The module cannot be copied for export: {error}") from error
    for module in modules:
        for layer in memo[id(module)].eval().modules():
            # Many policies move their inputs to a device that they remember.
            remembered = [name for name, found in vars(layer).items() if isinstance(found, torch.device)]
            vars(layer).update(dict.fromkeys(remembered, torch.device("cpu")))
    return copied


@contextmanager
def confined_to(module: Any) -> Iterator[None]:
    """Refuse any call to weights that are not the copy's. A closure in the copy still points at the live layers."""
    own, thread = set(map(id, module.modules())), threading.get_ident()

    def check(layer: Any, inputs: Any) -> None:
        if id(layer) not in own and threading.get_ident() == thread and layer.state_dict():
            raise UnsupportedValueError(
                f"The module calls a {type(layer).__name__} that is not one of its submodules, or reaches it through "
                "a closure or a compiled method. Make it an attribute, and call it from an ordinary method."
            )

    with import_torch().nn.modules.module.register_module_forward_pre_hook(check):
        yield
