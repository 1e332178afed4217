"""Files that the frameworks write during the test.

gear_sonic, xdrl and LeRobot cannot be installed beside the others. Their files are written here in the layout that
their source shows, from real torch, transformers and safetensors objects.
"""

import collections
import json
import pickle

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import savegame
from savegame import Record, export_onnx, read_foreign, warm_start
from tests.support import assert_same
from tests.transfer.onnx_support import Exported, assert_close


def read_and_import(path, tmp_path):
    """The tree, and the same after a trip through a savegame checkpoint."""
    tree = read_foreign(path)
    return tree, savegame.save(tmp_path / ".imported", tree, overwrite=True).load()


def assert_weights(actual, module):
    assert_same(dict(sorted(actual.items())), dict(sorted(module.state_dict().items())))


def assert_starts(new, source, old, **options):
    report = warm_start(new, source, **options)
    assert not (report.missing or report.unexpected or report.mismatched), report
    assert_weights(new.state_dict(), old)


def trained(module, *inputs):
    optimizer = torch.optim.Adam(module.parameters())
    module(*inputs).sum().backward()
    optimizer.step()
    return optimizer


def test_stable_baselines3_with_its_buffer_and_normaliser(tmp_path):
    from stable_baselines3 import SAC
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    def make():
        env = VecNormalize(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]))
        options = {"buffer_size": 50, "learning_starts": 8, "batch_size": 4, "policy_kwargs": {"net_arch": [8]}}
        return SAC("MlpPolicy", env, learning_rate=lambda left: 1e-3 * left, device="cpu", **options)

    model, folder = make().learn(12), tmp_path / "sac"
    folder.mkdir()
    model.save(folder / "model")
    model.save_replay_buffer(folder / "buffer")
    model.env.save(folder / "normaliser.pkl")
    for tree in read_and_import(folder, tmp_path):
        saved, data = tree["model"], tree["model"]["data"]
        assert_weights(saved["policy"], model.policy)
        assert_same(saved["actor.optimizer"], model.actor.optimizer.state_dict())
        assert_same(saved["pytorch_variables"]["log_ent_coef"], model.log_ent_coef)
        assert (data["num_timesteps"], data["learning_rate"].name, data["train_freq"][0]) == (12, "<lambda>", 1)
        assert_same(data["observation_space"].high, model.observation_space.high)
        assert_same([tree["buffer"].observations, tree["buffer"].pos], [model.replay_buffer.observations, 12])
        assert_same(vars(tree["normaliser"].obs_rms), vars(model.env.obs_rms))
    assert_starts(make().policy, folder / "model.zip", model.policy)
    assert_starts(make().actor, folder / "model.zip", model.actor, item="policy.actor")
    assert_starts(make().policy, folder, model.policy)

    obs = torch.randn(5, 3)
    deployed = Exported(export_onnx(model.actor, (torch.zeros(1, 3), True), tmp_path / "actor.onnx"))
    assert_close(deployed(obs), [model.actor(obs, deterministic=True)])


def test_stable_baselines3_ppo_keeps_its_optimizer_under_the_policys_name(tmp_path):
    from stable_baselines3 import PPO

    old, new = (PPO("MlpPolicy", "CartPole-v1", n_steps=4, batch_size=4, n_epochs=1, device="cpu") for _ in range(2))
    old.learn(4).save(tmp_path / "ppo")
    for source in (tmp_path / "ppo.zip", *read_and_import(tmp_path / "ppo.zip", tmp_path), tmp_path / ".imported"):
        assert_starts(new.policy, source, old.policy)


def test_a_hydra_configuration_becomes_plain(tmp_path):
    from omegaconf import OmegaConf

    config = {"agent": {"sizes": [8, {"last": None}], "rate": "${rate}"}, "rate": 0.5}
    torch.save({"agent": OmegaConf.create(config).agent}, tmp_path / "x.pt")
    for tree in read_and_import(tmp_path / "x.pt", tmp_path):
        assert_same(tree, {"agent": config["agent"]})


def test_rsl_rl(tmp_path):
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class Env:
        num_envs, num_actions, max_episode_length, device, cfg = 4, 2, 10, "cpu", None

        def get_observations(self):
            return TensorDict({"policy": torch.randn(4, 3) + 2}, [4])

        def step(self, actions):
            return self.get_observations(), torch.randn(4), torch.zeros(4, dtype=torch.long), {}

    def make():
        model = {"class_name": "RNNModel", "hidden_dims": [8], "obs_normalization": True}
        config = {
            "algorithm": {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 1},
            "actor": {**model, "distribution_cfg": {"class_name": "GaussianDistribution"}},
            "critic": dict(model),
            "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
            "num_steps_per_env": 4,
            "save_interval": 100,
        }
        return OnPolicyRunner(Env(), config)

    runner, path = make(), tmp_path / "model_0.pt"
    runner.learn(1)
    runner.save(path)
    actor = runner.alg.actor
    for tree in read_and_import(path, tmp_path):
        assert_same(tree, torch.load(path, weights_only=False))
    with pytest.raises(savegame.CheckpointNotFoundError, match=r"(?s)actor_state_dict.*critic_state_dict"):
        warm_start(make().alg.actor, path)
    assert_starts(make().alg.actor, path, actor, item="actor")

    with pytest.raises(ValueError, match="keeps state between calls"):  # the actor itself hides its state
        export_onnx(actor, Env().get_observations(), tmp_path / "actor.onnx")
    explicit = actor.as_onnx()
    options = {"recurrent": ["h_in", "c_in"], "output_names": explicit.output_names}
    deployed = Exported(export_onnx(explicit, explicit.get_dummy_inputs(), tmp_path / "actor.onnx", **options))
    actor.eval().reset()
    state = [torch.zeros(1, 4, explicit.hidden_size)] * 2
    for _ in range(20):
        obs = Env().get_observations()
        action, *state = deployed(obs["policy"], *state)
        assert_close(action, actor(obs))


def test_a_transformers_trainer_folder_and_shards(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def make():
        config = GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        return GPT2LMHeadModel(config)

    model = make()
    options = {"max_steps": 1, "save_steps": 1, "learning_rate": 0.125, "use_cpu": True, "report_to": []}
    arguments = TrainingArguments(tmp_path / "out", disable_tqdm=True, **options)
    Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 2).train()
    folder = tmp_path / "out/checkpoint-1"
    assert type(read_foreign(folder / "training_args.bin")) is Record
    for tree in read_and_import(folder, tmp_path):
        assert (tree["training_args"].learning_rate, tree["training_args"].lr_scheduler_type.value) == (0.125, "linear")
        assert (tree["trainer_state"]["global_step"], tree["config"]["n_embd"]) == (1, 8)
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
            assert_same(tree[name.partition(".")[0]], torch.load(folder / name, weights_only=False))
    assert_starts(make(), folder, model)  # the file leaves out the tied head

    model.save_pretrained(tmp_path / "sharded", max_shard_size="2KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
    assert sorted(read_foreign(tmp_path / "sharded")) == ["config", "generation_config", "model"]
    for source in (tmp_path / "sharded", tmp_path / "sharded/model.safetensors.index.json"):
        assert_starts(make(), source, model)


def test_the_layout_of_gear_sonic(tmp_path):
    from transformers import TrainerState, TrainingArguments

    policy, value, state = nn.Linear(3, 2), nn.Linear(3, 1), TrainerState(global_step=50)
    optimizer = trained(policy, torch.ones(3))
    state.rewbuffer, state.cur_reward_sum = collections.deque([1.0], 100), torch.ones(4)
    del state.log_history
    contents = {
        "policy_state_dict": policy.state_dict(),
        "value_state_dict": value.state_dict(),
        "optimizer_state_dict": optimizer.state_dict(),
        "lr_scheduler_state_dict": torch.optim.lr_scheduler.ConstantLR(optimizer).state_dict(),
        "state": state,
        "args": TrainingArguments(tmp_path, learning_rate=0.125, use_cpu=True, report_to=[]),
        "env_state_dict": {"motion_lib": {"failures": torch.zeros(5)}},
    }
    torch.save(contents, tmp_path / "last.pt")
    for tree in read_and_import(tmp_path / "last.pt", tmp_path):
        assert_same(vars(tree["state"]), vars(state))
        assert tree["args"].learning_rate == 0.125
    for source in (tmp_path / "last.pt", tmp_path / ".imported"):
        assert_starts(nn.Linear(3, 2), source, policy)
        assert_starts(nn.Linear(3, 1), source, value, item="value")


def test_the_layout_of_xdrl_with_a_tensordict_policy(tmp_path):
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule

    def make():
        return TensorDictModule(nn.Linear(3, 2), ["observation"], ["action"])

    policy, path = make(), tmp_path / "policy_step_00000010.pt"
    batch = TensorDict({"observation": torch.randn(5, 3)}, [5])
    torch.save({"policy_state_dict": policy.state_dict(), "step": 10, "meta": {"batch": batch}}, path)
    for tree in read_and_import(path, tmp_path):
        assert tree["step"] == 10 and torch.equal(
            tree["meta"]["batch"]._tensordict["observation"], batch["observation"]
        )
    assert_starts(make(), path, policy)
    assert_starts(nn.Linear(3, 2), path, policy.module)

    deployed = Exported(export_onnx(policy, batch[:1], tmp_path / "policy.onnx"))
    assert list(deployed.inputs) == ["observation"] and list(deployed.outputs)[-1] == "action"
    assert_close(deployed(batch["observation"])[-1], policy(batch)["action"])


def test_the_layout_of_early_lerobot(tmp_path):
    policy, frames = nn.Linear(3, 2), {"_obs": torch.randn(9, 3), "_done": np.zeros(9, bool), "idx": 9}
    for folder in ("models", "buffers"):
        (tmp_path / folder).mkdir()
    torch.save(
        {"model": policy.state_dict(), "model_target": nn.Linear(3, 2).state_dict()}, tmp_path / "models/final.pt"
    )
    (tmp_path / "buffers/final.pkl").write_bytes(pickle.dumps(frames))
    for tree in read_and_import(tmp_path, tmp_path):
        assert_same(tree["buffers"]["final"], frames)
    assert_starts(nn.Linear(3, 2), tmp_path / "models/final.pt", policy, item="model")


def test_the_layout_of_todays_lerobot(tmp_path):
    policy, step = nn.Linear(3, 2), tmp_path / "checkpoints/005000"
    optimizer = trained(policy, torch.ones(3)).state_dict()
    slots = {f"state/{n}/{key}": value for n, slot in optimizer["state"].items() for key, value in slot.items()}
    files = {
        "pretrained_model/config.json": {"type": "act"},
        "pretrained_model/train_config.json": {"steps": 5000},
        "pretrained_model/model.safetensors": policy.state_dict(),
        "pretrained_model/policy_preprocessor_step_3_normalizer_processor.safetensors": {"action.mean": torch.ones(2)},
        "training_state/optimizer_param_groups.json": optimizer["param_groups"],
        "training_state/optimizer_state.safetensors": slots,
        "training_state/rng_state.safetensors": {"torch_rng_state": torch.get_rng_state()},
        "training_state/training_step.json": {"step": 5000},
    }
    for name, contents in files.items():
        (step / name).parent.mkdir(parents=True, exist_ok=True)
        is_json = name.endswith(".json")
        (step / name).write_bytes(json.dumps(contents).encode() if is_json else safetensors.torch.save(contents))
    (step / "pretrained_model/README.md").write_text("A model card")
    (step.parent / "last").symlink_to(step.name)
    for tree in read_and_import(step.parent / "last", tmp_path):
        assert len(tree["pretrained_model"]) == 4 and tree["training_state"]["training_step"] == {"step": 5000}
        assert_same(tree["training_state"]["optimizer_state"]["state/0/exp_avg"], optimizer["state"][0]["exp_avg"])
    assert list(read_foreign(step.parent)) == ["005000"]
    for source in (step.parent / "last", step / "pretrained_model", tmp_path / ".imported"):
        assert_starts(nn.Linear(3, 2), source, policy)
