import importlib

import torch
from torchrl.trainers import CountFramesLog

parts = importlib.import_module("tests.integrations.torchrl_scripts")

torch.manual_seed(0)
trainer = parts.by_hand(120)
CountFramesLog(1).register(trainer, "frames")
trainer.register_op("post_steps", lambda: tick())
trainer.train()
torch.save(parts.outcome(trainer), "result.pt")
