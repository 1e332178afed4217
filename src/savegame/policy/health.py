"""Tells NaN or infinity that has appeared from the kind that was always there, such as an attention mask's."""

from __future__ import annotations

from collections.abc import Collection, Mapping


class Health:
    """The record of which weights have been NaN or infinite from the start."""

    def __init__(self) -> None:
        self._normal: dict[str, bool] = {}  # by tensor name: whether it has been non-finite since it was first seen

    def accept(self, names: Collection[str], nonfinite: Collection[str]) -> None:
        """Take this state as the healthy starting point."""
        self._normal = {name: name in nonfinite for name in names}

    def judge(self, roles: Mapping[str, str], nonfinite: Collection[str]) -> list[str]:
        """Return the tensors that have turned non-finite. `roles` gives each one's holder: "module" or "optimizer"."""
        for name, role in roles.items():
            # A buffer may be built late and hold infinity from the start; an optimizer's late slots may not.
            self._normal[name] = name in nonfinite and self._normal.get(name, role == "module")
        return [name for name in nonfinite if not self._normal[name]]
