"""The generators that a hook may draw from. A hook that runs once more after a restart gets them as it had them."""

from __future__ import annotations

from typing import Any

from savegame.integrations import Capsule, GlobalRandom, how_saved


def take(trainer: Any) -> dict[str, Any]:
    own = _own(trainer)
    return {"global": GlobalRandom().state_dict(), "own": Capsule("generators").take(own)[0] if own else None}


def put(trainer: Any, state: dict[str, Any]) -> None:
    GlobalRandom().load_state_dict(state["global"])
    if state["own"] is not None:
        Capsule("generators").put(_own(trainer), state["own"])


def _own(trainer: Any) -> dict[str, Any]:
    owners = {"model": trainer.lightning_module, "datamodule": trainer.datamodule}
    fields = ((f"{name}_{key}", one) for name in owners for key, one in getattr(owners[name], "__dict__", {}).items())
    return {name: one for name, one in fields if how_saved(one) == "generator"}
