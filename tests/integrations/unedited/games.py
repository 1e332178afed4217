import importlib

import torch
from rl_games.torch_runner import Runner

parts = importlib.import_module("tests.integrations.rl_games_scripts")

watcher = parts.Watcher(lambda epoch: tick())
runner = Runner(watcher)
runner.load(parts.parameters("adaptive", max_epochs=10))
runner.run({"train": True})
torch.save(watcher.algo.model.state_dict(), "result.pt")
