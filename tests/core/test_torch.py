"""Modules, optimizers and their like."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import savegame
from tests.support import assert_same

pytestmark = pytest.mark.old_torch


def save(directory, state, step=1, **options):
    with savegame.Checkpointer(directory, state, **options) as ckpt:
        ckpt.resume()
        ckpt.save(step)
    return savegame.Run(directory).latest


def resume(directory, state, **options):
    with savegame.Checkpointer(directory, state) as ckpt:
        ckpt.resume(required=True, **options)
    return ckpt.resumed


def network(outputs=2):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, outputs))


def learner(make=torch.optim.Adam, **options):
    policy = network()
    optimizer = make(policy.parameters(), **{"lr": 0.01, **options})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    return {"policy": policy, "optimizer": optimizer, "schedule": schedule, "scaler": torch.amp.GradScaler("cpu")}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["scaler"].scale(state["policy"](torch.randn(6, 4)).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["schedule"].step()


def contents(state):
    return copy.deepcopy({name: item.state_dict() for name, item in state.items()})


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "NAdam", "RMSprop", "Adagrad", "ASGD", "SGD"])
def test_training_continues_bit_for_bit(tmp_path, name, before):
    state = learner(getattr(torch.optim, name))
    train(state, before)
    save(tmp_path, state)
    train(state, 3)
    other = learner(getattr(torch.optim, name))
    train(other, 1)
    assert resume(tmp_path, other).exact
    train(other, 3)
    assert_same(contents(other), contents(state))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.head.weight = self.embedding.weight


def test_the_stock_library_opens_a_module_with_tied_weights(tmp_path):
    policy, other = Tied().to(torch.bfloat16), Tied().to(torch.bfloat16)
    checkpoint = save(tmp_path, {"policy": policy})
    other.load_state_dict(safetensors.torch.load_file(checkpoint.path / "policy.safetensors"))
    assert_same(other.state_dict(), policy.state_dict())
    loaded = checkpoint.load("policy")
    assert loaded["head.weight"] is loaded["embedding.weight"]


def test_a_large_module_is_shards_with_an_index_and_frozen_ones_are_linked(tmp_path, tiny_parts):
    policy = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20)))
    policy[:18].requires_grad_(False)
    with savegame.Checkpointer(tmp_path, {"policy": policy}) as ckpt:
        ckpt.save(1)
        for parameter in policy[18:].parameters():
            parameter.data += 1
        ckpt.save(2)
    first, second = savegame.Run(tmp_path).checkpoints
    index = json.loads((second.path / "policy.safetensors.index.json").read_text())["weight_map"]
    for key, tensor in policy.state_dict().items():
        assert_same(safetensors.torch.load_file(second.path / index[key])[key], tensor)
        assert (first.path / index[key]).samefile(second.path / index[key]) == (int(key.split(".")[0]) < 18)


def test_a_copy_loads_after_its_run_is_deleted(tmp_path, tiny_parts):
    state = {"policy": network(), "replay": torch.rand(500, 8)}
    save(tmp_path / "run", state, 1)
    shutil.copytree(save(tmp_path / "run", state, 2).path, tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    assert_same(savegame.load(tmp_path / "copy"), {"policy": state["policy"].state_dict(), "replay": state["replay"]})


def compiled_inside(module):
    module[0] = torch.compile(module[0], backend="eager")
    return module


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), compiled_inside, nn.DataParallel])
def test_wrapped_and_plain_modules_load_each_other(tmp_path, wrap):
    source, plain, back = network(), network(), network()
    expected, wrapped = copy.deepcopy(source.state_dict()), wrap(source)
    save(tmp_path / "a", {"policy": wrapped, "optimizer": torch.optim.Adam(wrapped.parameters())})
    state = {"policy": plain, "optimizer": torch.optim.Adam(plain.parameters())}
    resume(tmp_path / "a", state)
    assert_same(plain.state_dict(), expected)
    save(tmp_path / "b", state)
    weight = back[0].weight
    resume(tmp_path / "b", {"policy": wrap(back), "optimizer": torch.optim.Adam(back.parameters())})
    assert torch.equal(weight.cpu(), expected["0.weight"])  # DataParallel moves a module to the GPU, if there is one


def test_a_shared_encoder_stays_shared(tmp_path):
    def build():
        encoder = nn.Linear(3, 3)
        return {"actor": nn.Sequential(encoder, nn.Linear(3, 2)), "critic": nn.Sequential(encoder, nn.Linear(3, 1))}

    saved, live = build(), build()
    address = live["actor"][0].weight.data_ptr()
    save(tmp_path, saved)
    resume(tmp_path, live)
    assert live["actor"][0].weight is live["critic"][0].weight
    assert live["actor"][0].weight.data_ptr() == address
    assert_same(contents(live), contents(saved))


def test_every_difference_is_listed_and_nothing_is_touched(tmp_path):
    save(tmp_path, {"policy": network(8), "actor": network(), "table": torch.zeros(3)})
    live = {"policy": network(12), "ema": network(), "table": torch.ones(4)}
    before = copy.deepcopy(live["policy"].state_dict())
    with pytest.raises(savegame.StateMismatchError) as caught:
        resume(tmp_path, live)
    text = " ".join(str(caught.value).split())
    assert "policy.3.weight saved (8, 8), live (12, 8)" in text
    assert "table saved (3,), live (4,)" in text
    assert "actor saved, but not in `state`" in text
    assert "ema in `state`, but not saved" in text
    assert_same(live["policy"].state_dict(), before)


def test_optimizer_slots_are_checked_by_parameter_name(tmp_path):
    def build(order):
        policy = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        return {"policy": policy, "optimizer": torch.optim.Adam([policy[index].weight for index in order])}

    save(tmp_path, build([0, 1]))
    with pytest.raises(savegame.StateMismatchError, match=r"saved for policy\.0\.weight, live for policy\.1\.weight"):
        resume(tmp_path, build([1, 0]))


def test_a_new_rate_and_a_new_average_survive_a_requeue(tmp_path):
    state = learner()
    train(state, 2)
    save(tmp_path, state)
    options = {"skip": ["optimizer.param_groups.*.lr"], "allow_new": ["ema"]}
    changed = {**learner(lr=0.5), "ema": network()}
    with savegame.Checkpointer(tmp_path, changed) as ckpt:
        ckpt.resume(**options)
        assert changed["optimizer"].param_groups[0]["lr"] == 0.5
        assert_same(changed["optimizer"].state_dict()["state"], state["optimizer"].state_dict()["state"])
        assert (ckpt.resumed.new, ckpt.resumed.exact) == (["ema"], False)
        ckpt.save(2)
    requeued = {**learner(lr=0.5), "ema": network()}
    resume(tmp_path, requeued, **options)
    assert_same(contents(requeued), contents(changed))


def test_an_overwritten_hyperparameter_is_reported(tmp_path):
    save(tmp_path, learner(eps=1e-3))
    report = resume(tmp_path, learner(eps=1e-5), settings="saved")
    assert report.overwritten == [("optimizer.param_groups.0.eps", 1e-5, 1e-3)]


def test_frozen_opponents_come_back_and_are_on_disk_once(tmp_path):
    def build():
        return {"policy": network(), "pool": [{"net": network(), "rating": torch.rand(()).item()} for _ in range(5)]}

    state, other = build(), build()
    with savegame.Checkpointer(tmp_path, state, keep_last=2) as ckpt:
        for step in range(1, 4):
            state["policy"][0].weight.data += 1
            state["pool"][0]["rating"] += 1
            ckpt.save(step)
    resume(tmp_path, other)
    for live, saved in zip(other["pool"], state["pool"], strict=True):
        assert_same([live["rating"], live["net"].state_dict()], [saved["rating"], saved["net"].state_dict()])
    files = list(tmp_path.glob("step-*/pool.*.safetensors"))
    assert (len(files), len({file.stat().st_ino for file in files})) == (10, 5)


def test_modes_lazy_modules_and_bare_parameters(tmp_path):
    def build():
        return {"policy": nn.Sequential(nn.LazyLinear(2), nn.Dropout()), "alpha": nn.Parameter(torch.rand(()))}

    saved, live = build(), build()
    saved["policy"](torch.ones(1, 5))
    saved["policy"][1].eval()
    alpha = live["alpha"]
    save(tmp_path, saved)
    resume(tmp_path, live)
    assert_same(live["policy"].state_dict(), saved["policy"].state_dict())
    assert (live["policy"].training, live["policy"][1].training) == (True, False)
    assert alpha.item() == saved["alpha"].item()


def test_nan_weights_leave_the_last_healthy_checkpoint_in_charge(tmp_path, caplog):
    policy = network()
    policy.register_buffer("mask", torch.tensor([-torch.inf]))  # was never finite, so it is no sign of trouble
    healthy = copy.deepcopy(policy.state_dict())
    with savegame.Checkpointer(tmp_path, {"policy": policy}, keep_last=1, every=1) as ckpt:
        ckpt.step(1, score=1)
        policy[3].bias.data[0] = torch.nan
        ckpt.step(2, score=9)
        ckpt.step(3)
    assert "NaN or infinity has appeared in policy.3.bias." in caplog.text
    run = savegame.Run(tmp_path)
    assert ([(one.step, one.healthy) for one in run.checkpoints], run.best.step) == ([(1, True), (3, False)], 1)
    policy[3].bias.data[0] = 0
    assert resume(tmp_path, {"policy": policy}).step == 1
    assert_same(policy.state_dict(), healthy)


def test_the_health_check_can_be_turned_off(tmp_path):
    policy = network()
    with savegame.Checkpointer(tmp_path, {"policy": policy}, check_health=False) as ckpt:
        policy[0].bias.data[0] = torch.inf
        ckpt.save(1)
        assert ckpt.resume() == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors_and_generators(tmp_path):
    def build():
        return {"policy": network().cuda(), "replay": torch.rand(1 << 16, 64, device="cuda").T}

    state, other = build(), build()
    expected = state["replay"].cpu()
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(1)
        state["replay"].zero_()
    drawn = torch.rand(3, device="cuda")
    resume(tmp_path, other)
    assert torch.equal(torch.rand(3, device="cuda"), drawn)
    assert torch.equal(other["replay"].cpu(), expected)
    assert savegame.load(tmp_path, "replay").is_cpu
