import importlib

import torch
from rsl_rl.runners import OnPolicyRunner

parts = importlib.import_module("tests.integrations.rsl_rl_scripts")


class Runner(OnPolicyRunner):
    def learn(self, num_learning_iterations, init_at_random_ep_len=False):
        super().learn(num_learning_iterations, init_at_random_ep_len)


torch.manual_seed(0)
runner = Runner(parts.Reach(), {"num_steps_per_env": 5, "save_interval": 100, **parts.ppo()[1]}, None)
runner.iteration_callbacks.append(lambda *_: tick())
runner.learn(5)
runner.learn(num_learning_iterations=5)
torch.save(runner.alg.save(), "result.pt")
