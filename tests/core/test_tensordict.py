import torch
from tensordict import TensorDict

import savegame


def batch(rows):
    return TensorDict({"obs": torch.rand(rows, 2), "next": {"done": torch.rand(rows) > 0.5}}, [rows])


def test_tensordicts_are_restored_in_place_resized_built_and_dropped(tmp_path):
    saved = {"same": batch(3), "resized": batch(5), "late": batch(2), "gone": None, "rows": [batch(1), batch(1)]}
    live = {"same": batch(3).lock_(), "resized": batch(1), "late": None, "gone": batch(1), "rows": []}
    obs, resized = live["same"]["obs"], live["resized"]
    savegame.save(tmp_path / "saved", {"state": saved}).restore({"state": live})
    assert live["same"]["obs"] is obs and live["resized"] is resized and live["gone"] is None
    for name in ("same", "resized", "late"):
        assert live[name].batch_size == saved[name].batch_size and (live[name] == saved[name]).all()
    assert (torch.cat(live["rows"]) == torch.cat(saved["rows"])).all()
