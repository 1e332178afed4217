"""A small actor-critic trainer that drives transformers' callbacks in the way that GR00T's does."""

import os
import signal
from collections import deque
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from savegame.integrations.transformers import ModelSaveCallback, SavegameCallback
from tests.integrations.transformers_script import make_trainer, send


def make_policy():
    class Policy(torch.nn.Linear):  # local, so that an export process need not import this module and transformers
        def forward(self, observations):
            return super().forward(observations["actor_obs"] - self.mean).tanh()

    policy = Policy(3, 3)
    policy.register_buffer("mean", torch.zeros(3))  # a normaliser that ranks do not exchange
    return policy


class Model(torch.nn.Module):
    def __init__(self, value, disc):
        super().__init__()
        self.policy = make_policy()
        self.value_model = torch.nn.Linear(3, 1) if value else None
        if disc:
            self.disc_model = torch.nn.Linear(3, 1)


class Env:
    def __init__(self):
        self.is_evaluating = False
        self.position, self.obs_buf_dict = torch.randn(4, 3), {}

    def observe(self):
        self.obs_buf_dict = {"actor_obs": self.position, "critic_obs": -self.position}
        return self.obs_buf_dict

    def get_env_state_dict(self):
        return {"motion_lib": {"position": self.position}}

    def load_env_state_dict(self, state):
        self.position = state["motion_lib"]["position"]


class Handler(CallbackHandler):
    def call_event(self, event, args, state, control, **kwargs):
        return super().call_event(event, args, state, control, env=self.env, accelerator=self.accelerator, **kwargs)


class RLTrainer:
    def __init__(self, callback, steps=12, value=True, disc=True, checkpoint=None, rate=0.01):
        self.args = TrainingArguments(str(callback.save_dir), learning_rate=rate, report_to=[], use_cpu=True)
        self.accelerator = Accelerator(cpu=True)
        torch.manual_seed(0)
        self.model = Model(value, disc)
        torch.manual_seed(self.accelerator.process_index)
        self.env = Env()
        optimizer = torch.optim.AdamW(self.model.parameters(), self.args.learning_rate)
        self.lr_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        self.handler = Handler([DefaultFlowCallback, callback], self.model, None, optimizer, self.lr_scheduler)
        self.handler.env, self.handler.accelerator = self.env, self.accelerator
        self.optimizer = self.accelerator.prepare(optimizer)
        self.state = TrainerState(max_steps=steps, is_world_process_zero=self.accelerator.is_main_process)
        self.state.rewbuffer = deque(maxlen=5)
        self.state.cur_reward_sum = self.cur_reward_sum = torch.zeros(4)
        if checkpoint:
            self.load_checkpoint(checkpoint)

    def load_checkpoint(self, path):
        """Reads what GR00T's trainer reads, in the same way."""
        saved = torch.load(path, weights_only=False)
        for name in ("policy", "value", "disc"):
            module = getattr(self.model, name if name == "policy" else f"{name}_model")
            module.load_state_dict(saved[f"{name}_state_dict"])
        self.optimizer.load_state_dict(saved["optimizer_state_dict"])
        self.lr_scheduler.load_state_dict(saved["lr_scheduler_state_dict"])
        self.args.learning_rate = saved["args"].learning_rate
        self.env.load_env_state_dict(saved["env_state_dict"])
        for name in ("global_step", "rewbuffer", "cur_reward_sum"):
            setattr(self.state, name, saved["state"].__dict__[name])
        self.cur_reward_sum = self.state.cur_reward_sum

    def train(self, after_update=lambda step: None):
        control = self.handler.on_train_begin(self.args, self.state, TrainerControl())
        while not control.should_training_stop:  # and no on_train_end after that
            self.update()
            after_update(self.state.global_step)
            control = self.handler.on_step_end(self.args, self.state, control)
        return self

    def update(self):
        action = self.model.policy(self.env.observe())
        position = self.env.position + action + torch.randn(4, 3) / 10
        cost = position.square().sum(1)
        critics = [module for module in self.model.children() if module is not self.model.policy]
        loss = cost.mean() + sum(
            (critic(self.env.position)[:, 0] - cost.detach()).square().mean() for critic in critics
        )
        self.args.learning_rate *= 1.1 if loss > 5 else 0.9
        self.optimizer.param_groups[0]["lr"] = self.args.learning_rate
        loss.backward()
        for parameter in self.model.parameters():
            parameter.grad = self.accelerator.reduce(parameter.grad, "mean")
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.lr_scheduler.step()
        self.env.position = position.detach()
        self.model.policy.mean.lerp_(self.env.position.mean(0), 0.1)
        self.cur_reward_sum -= cost.detach()
        self.state.rewbuffer.append(self.cur_reward_sum.mean().item())
        self.state.log_history.append({"loss": loss.item()})
        self.state.global_step += 1

    def result(self):
        return {
            "weights": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.lr_scheduler.state_dict(),
            "rest": [self.args.learning_rate, self.state.rewbuffer, self.cur_reward_sum, self.env.position],
        }


def main(directory, kill_at=None, load=False):
    """With `load`, the trainer itself reads last.pt first, as under GR00T's resume=True."""
    callback, last = ModelSaveCallback(directory, 4, 2, export=False, keep_last=None), Path(directory) / "last.pt"
    trainer = RLTrainer(callback, checkpoint=last if load and last.exists() else None)
    trainer.train(lambda step: step == kill_at and os.kill(os.getpid(), signal.SIGKILL))
    result = {"resumed": callback.resumed and callback.resumed.step, **trainer.result()}
    torch.save(result, Path(directory) / f"result-{trainer.accelerator.process_index}.out")
    os._exit(0)


def _add_up_losses(model, inputs, output):
    model.seen.add_(output.loss.detach())


def stock_trainer(directory, kill_at=0):
    trainer = make_trainer(directory, [send(kill_at)], ddp_backend="gloo", ddp_find_unused_parameters=True)
    trainer.model.register_buffer("seen", torch.zeros(()))
    trainer.model.register_forward_hook(_add_up_losses)
    callback = SavegameCallback(trainer, Path(directory) / "run", every=2)
    trainer.add_callback(callback)
    trainer.train()
    result = {"resumed": callback.resumed and callback.resumed.step, "weights": trainer.model.state_dict()}
    torch.save(result, Path(directory) / f"result-{trainer.args.process_index}.out")
    os._exit(0)


def on_two_ranks(script, directory, port, **options):
    children = []
    for rank in "01":
        if not (pid := os.fork()):
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            globals()[script](directory, **options)
        children.append(pid)
    print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children])
