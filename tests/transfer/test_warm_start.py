import ast
import copy
import logging
import re

import numpy as np
import pytest
import torch
from torch import nn

import savegame
from savegame import CheckpointNotFoundError, StateMismatchError, warm_start
from tests.support import assert_same, flip_bit, run_code

NAMES = ["encoder.weight", "encoder.bias", "head.weight", "head.bias"]


class Policy(nn.Module):
    def __init__(self, observations=4, actions=10):
        super().__init__()
        self.encoder, self.head = nn.Linear(observations, 8), nn.Linear(8, actions)

    def forward(self, observation):
        return self.head(self.encoder(observation).tanh())


def weights(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def prefixed(prefix, module):
    return {prefix + name: value for name, value in module.state_dict().items()}


def save_run(directory, state, **options):
    with savegame.Checkpointer(directory, state, **options) as ckpt:
        ckpt.save(700)
    return directory


def test_every_kind_of_source(tmp_path):
    old = Policy()
    optimizer = torch.optim.Adam(old.parameters())
    old(torch.ones(4)).sum().backward()
    optimizer.step()
    (tmp_path / "mirror").mkdir()
    url = (tmp_path / "mirror").as_uri()
    mirror = savegame.listeners.Mirror(url)
    run = save_run(tmp_path / "run", {"policy": old, "optimizer": optimizer}, listeners=[mirror])
    torch.save(old.state_dict(), tmp_path / "bare.pt")
    rest = {"optimizer": optimizer.state_dict(), "rng": {"cpu": torch.get_rng_state()}, "alpha": torch.ones(1)}
    torch.save({"model_state_dict": old.state_dict(), **rest}, tmp_path / "nested.pt")
    np.savez(tmp_path / "arrays.npz", **{name: value.numpy() for name, value in weights(old).items()})
    for name, tree in {"root": old.state_dict(), "items": weights(old), "named": {"actor": old, **rest}}.items():
        savegame.save(tmp_path / name, tree)
    paths = [tmp_path / name for name in ("bare.pt", "nested.pt", "arrays.npz", "root", "items", "named")]
    latest = savegame.Run(run).latest
    for source in [run, str(run), url, savegame.Run(run), latest, latest.path, old, old.state_dict(), *paths]:
        new = Policy()
        parameter, generator = new.head.weight, torch.get_rng_state()
        report = warm_start(new, source)
        assert_same(weights(new), weights(old))
        assert report.loaded == NAMES and not (report.missing or report.unexpected or report.mismatched)
        assert new.head.weight is parameter and new.training and torch.equal(torch.get_rng_state(), generator)


@pytest.mark.filterwarnings("ignore")
def test_whole_pickled_modules_and_torchscript(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.BatchNorm1d(3)))

    old = make()
    old(torch.randn(5, 2))
    torch.save(old, tmp_path / "new.pt")
    torch.save(old, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.jit.script(old).save(tmp_path / "script.pt")
    savegame.save(tmp_path / "imported", savegame.read_foreign(tmp_path / "new.pt"))
    for name in ("new.pt", "old.pt", "script.pt", "imported"):
        new = make()
        assert not warm_start(new, tmp_path / name).unexpected
        assert_same(weights(new), weights(old))


def test_a_10_action_policy_starts_a_20_action_task_at_step_0(tmp_path):
    old, new = Policy(actions=10), Policy(actions=20)
    run, before = save_run(tmp_path / "a", {"policy": old}), weights(new)
    with savegame.Checkpointer(tmp_path / "b", {"policy": new}) as ckpt:
        with pytest.raises(StateMismatchError, match=r"head.weight +saved \(10, 8\), live \(20, 8\)"):
            ckpt.resume(start_from=run)
        report = warm_start(new, run, resize=True)
        assert ckpt.resume() == 0
    assert (report.loaded, report.resized, report.mismatched) == (NAMES[:2], NAMES[2:], [])
    assert torch.equal(new.head.weight[:10], old.head.weight)
    assert torch.equal(new.head.weight[10:], before["head.weight"][10:])
    assert re.search(r"resized +head.weight +\(10, 8\) +\(20, 8\)", str(report))


def test_what_does_not_fit_is_reported_while_the_rest_loads(caplog):
    old, new = Policy(actions=3), Policy()
    new.extra, before = nn.Parameter(torch.ones(1)), weights(new)
    report = warm_start(new, {**old.state_dict(), "value.bias": torch.ones(1)})
    assert str(report).splitlines() == [
        "Warm start from the given state: 2 loaded, 2 mismatched, 1 missing, 1 unexpected",
        "  result      weight          source  module",
        "  loaded      encoder.weight  (8, 4)  (8, 4)",
        "  loaded      encoder.bias    (8,)    (8,)",
        "  mismatched  head.weight     (3, 8)  (10, 8)",
        "  mismatched  head.bias       (3,)    (10,)",
        "  missing     extra                   (1,)",
        "  unexpected  value.bias      (1,)",
        "resize=True copies the overlap of weights whose sizes differ.",
    ]
    assert torch.equal(new.encoder.weight, old.encoder.weight) and torch.equal(new.head.bias, before["head.bias"])
    assert caplog.record_tuples == [("savegame", logging.WARNING, str(report))]


def test_a_dry_run_reports_the_same_and_changes_nothing():
    old, new = Policy(3, 3), Policy()
    before = weights(new)
    dry = warm_start(new, old, resize=True, zero_new_inputs=True, dry_run=True)
    assert_same(weights(new), before)
    assert str(dry).splitlines()[1:] == str(warm_start(new, old, resize=True)).splitlines()[1:]


class Recurrent(nn.Module):
    def __init__(self, observations, hidden, actions):
        super().__init__()
        self.register_buffer("std", torch.ones(1, observations))
        self.log_std = nn.Parameter(torch.full((1, actions), -0.5))
        self.memory, self.head = nn.LSTM(observations, hidden), nn.Linear(hidden, actions)

    def forward(self, observations):
        return self.head(self.memory(observations / self.std)[0])


@pytest.mark.parametrize("hidden", [5, 7])
def test_with_new_inputs_zeroed_the_policy_acts_as_before(hidden):
    old, new = Recurrent(4, 5, 2), Recurrent(6, hidden, 3)
    old.std.uniform_(1, 2)
    observations = torch.randn(20, 6)
    warm_start(new, old, resize=True)
    assert not torch.allclose(new(observations)[:, :2], old(observations[:, :4]), atol=1e-4)
    warm_start(new, old, resize=True, zero_new_inputs=True)
    torch.testing.assert_close(new(observations)[:, :2], old(observations[:, :4]))
    assert new.std[0, 4:].tolist() == [1, 1] and new.log_std[0, 2] == -0.5


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_new_image_channels(layer):
    old, new, image = layer(3, 2, 3), layer(4, 2, 3), torch.randn(1, 4, 5, 5)
    warm_start(new, old, resize=True, zero_new_inputs=True)
    torch.testing.assert_close(new(image), old(image[:, :3]))


def test_shrinking_and_another_number_of_dimensions():
    old, new = Policy(6, 10), Policy(4, 3).double()
    report = warm_start(new, {**old.state_dict(), "head.bias": torch.ones(1, 3)}, resize=True, zero_new_inputs=True)
    assert torch.equal(new.encoder.weight, old.encoder.weight[:, :4].double())
    assert torch.equal(new.head.weight, old.head.weight[:3].double()) and report.mismatched == ["head.bias"]


@pytest.mark.parametrize(
    "options, loaded",
    [
        ({"include": "encoder"}, NAMES[:2]),
        ({"include": ["*.bias", "head."]}, NAMES[1:]),
        ({"exclude": "head.*"}, NAMES[:2]),
        ({"include": "encoder", "exclude": ["*.bias"]}, NAMES[:1]),
    ],
)
def test_include_and_exclude(options, loaded):
    old, new = Policy(), Policy()
    expected = {**weights(new), **{name: weights(old)[name] for name in loaded}}
    report = warm_start(new, old, **options)
    assert_same(weights(new), expected)
    assert report.loaded == loaded and report.excluded == [name for name in NAMES if name not in loaded]


def test_a_pattern_that_names_nothing_is_a_warning(caplog):
    warm_start(Policy(), Policy(), exclude="haed", rename={"enc": "encoder"})
    assert "exclude='haed' names no weight" in caplog.text and "rename='enc' names nothing" in caplog.text


@pytest.mark.parametrize(
    "prefix, rename",
    [
        ("actor.", {"actor": ""}),
        ("module.actor.", {"actor.": ""}),
        ("module.actor.", {"module.actor": ""}),
        ("nets.3.", {"nets.*.encoder": "encoder", "nets.*.*.weight": "head.weight", "nets.*.head": "head"}),
        ("old_", {"old_*": "*"}),
        ("old_", lambda name: name[4:]),
    ],
)
def test_rename(prefix, rename):
    old, new = Policy(), Policy()
    assert f"from {prefix}head.bias" in str(warm_start(new, prefixed(prefix, old), rename=rename))
    assert_same(weights(new), weights(old))


def test_a_renamed_weight_displaces_its_namesake_and_two_cannot_merge():
    online, target, new = Policy(), Policy(), Policy()
    source = {**online.state_dict(), **prefixed("target.", target)}
    assert warm_start(new, source, rename={"target": ""}).unexpected == NAMES
    assert_same(weights(new), weights(target))
    with pytest.raises(ValueError, match=r"rename turns both a.encoder.weight and b.encoder.weight into"):
        warm_start(new, {**prefixed("a.", online), **prefixed("b.", target)}, rename={"a": "", "b": ""})


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, lambda m: nn.ModuleDict({"module": m})])
def test_wrappers_on_either_side(prefix, wrap):
    old, new = Policy(), Policy()
    source = {name.replace("head.", "head._orig_mod."): value for name, value in prefixed(prefix, old).items()}
    assert len(warm_start(wrap(new), source, include=["encoder", "head"]).loaded) == 4
    assert_same(weights(new), weights(old))


def test_a_real_submodule_called_module_is_not_taken_for_a_wrapper():
    def make():
        return nn.ModuleDict({"module": nn.ModuleDict({"a": nn.Linear(1, 1)}), "a": nn.Linear(1, 1)})

    old, new = make(), make()
    warm_start(new, old)
    assert_same(weights(new), weights(old))


@pytest.mark.parametrize("wrapped", [False, True])
def test_loading_nothing_is_an_error_whose_suggestion_works(wrapped):
    old, new = Policy(), Policy()
    module = nn.ModuleDict({"pi": new}) if wrapped else new
    source = {**prefixed("net.", old), **prefixed("critic.", Policy(7, 1))}
    before = weights(new)
    with pytest.raises(StateMismatchError, match="Nothing in the given state fits") as caught:
        warm_start(module, source)
    assert_same(weights(new), before)
    warm_start(module, source, rename=ast.literal_eval(re.search(r"rename=(\{.*\})", str(caught.value))[1]))
    assert_same(weights(new), weights(old))


def test_other_ways_of_loading_nothing():
    with pytest.raises(StateMismatchError, match="resize=True"):
        warm_start(nn.Linear(2, 2), nn.Linear(3, 3), dry_run=True)
    with pytest.raises(StateMismatchError, match="Check include="):
        warm_start(Policy(), Policy(), include="nothing")
    with pytest.raises(StateMismatchError, match=r'as in {"kernel": "weight"}'):
        warm_start(nn.Linear(2, 2), {"kernel": torch.ones(2, 2)})
    with pytest.raises(CheckpointNotFoundError, match="holds no weights"):
        warm_start(Policy(), {"step": 3})


@pytest.mark.parametrize("ours", [True, False])
def test_several_candidates_are_listed(tmp_path, ours):
    actor, critic, new = Policy(), nn.Linear(4, 1), Policy()
    if ours:
        source = save_run(tmp_path, {"agent": {"actor": actor, "critic": critic}, "replay": {"obs": np.ones(3)}})
    else:
        source = {"agent": {"actor": actor.state_dict(), "critic": critic.state_dict()}, "replay": {"obs": np.ones(3)}}
    with pytest.raises(CheckpointNotFoundError) as caught:
        warm_start(new, source)
    assert str(caught.value).splitlines()[1:] == [
        "  item='agent.actor'  4 tensors, 4 named as in the module",
        "  item='agent.critic'  2 tensors, 0 named as in the module",
    ]
    with pytest.raises(StateMismatchError, match=r"Other candidates for item=: agent.actor, agent.critic"):
        warm_start(new, source, item="agent")
    assert warm_start(new.head, source, item="agent.actor.head").loaded == ["weight", "bias"]
    assert warm_start(new, source, item="actor").item == "agent.actor"
    assert_same(weights(new), weights(actor))


def test_a_named_item_is_never_swapped_for_another():
    state = Policy().state_dict()
    for source in ({"critic": state}, state):
        with pytest.raises(CheckpointNotFoundError, match="has no weights under 'actor'"):
            warm_start(Policy(), source, item="actor")
    with pytest.raises(CheckpointNotFoundError, match="several candidates for 'policy'"):
        warm_start(Policy(), {"red": {"policy": state}, "blue": {"policy": state}})


def test_another_tools_whole_run_is_not_read(tmp_path):
    for step in range(10, 30):
        (tmp_path / f"model_{step}.pt").touch()
    with pytest.raises(CheckpointNotFoundError, match=r"20 checkpoints, from model_10.pt to model_29.pt"):
        warm_start(Policy(), tmp_path)


def test_policy_may_be_a_prefix_or_a_part_of_the_module():
    agent = nn.ModuleDict({"policy": Policy(), "value": Policy()})
    assert warm_start(Policy(), agent).loaded == NAMES
    assert len(warm_start(copy.deepcopy(agent), agent).loaded) == 8


def test_only_the_item_is_read_and_it_is_verified(tmp_path):
    run = save_run(tmp_path, {"policy": Policy(), "replay": {"obs": np.random.default_rng(0).random(1000)}})
    folder, new = savegame.Run(run).latest.path, Policy()
    next(folder.glob("replay*")).unlink()
    warm_start(new, run)
    flip_bit(folder / "policy.safetensors")
    before = weights(new)
    with pytest.raises(savegame.CorruptCheckpointError):
        warm_start(new, run)
    assert_same(weights(new), before)


def test_a_run_that_ended_in_nan_gives_its_last_healthy_weights(tmp_path, caplog):
    old, new = Policy(), Policy()
    healthy = weights(old)
    with savegame.Checkpointer(tmp_path, {"policy": old}) as ckpt:
        ckpt.save(1)
        old.head.bias.data.fill_(float("nan"))
        ckpt.save(2)
    warm_start(new, tmp_path)
    assert_same(weights(new), healthy)
    assert "Taking step 1" in caplog.text


def test_tied_weights():
    def make():
        return nn.ModuleDict({"a": nn.Linear(2, 2, bias=False), "b": nn.Linear(2, 2, bias=False)})

    apart, tied = make(), make()
    tied.b.weight = tied.a.weight
    assert warm_start(tied, {"b.weight": apart.b.weight}).loaded == ["a.weight", "b.weight"]
    assert tied.a.weight is tied.b.weight and torch.equal(tied.a.weight, apart.b.weight)
    report = warm_start(tied, apart)
    assert (report.loaded, report.mismatched) == (["a.weight"], ["b.weight"]) and "tied to a.weight" in str(report)
    assert torch.equal(tied.a.weight, apart.a.weight)


def test_lazy_layers_extra_state_and_inference_tensors():
    class Counting(nn.Module):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    old, new = nn.Sequential(nn.Linear(3, 2), Counting()), nn.Sequential(nn.LazyLinear(2), Counting())
    old[1].count = 5
    warm_start(new, old)
    assert torch.equal(new[0].weight, old[0].weight) and new[1].count == 5
    with torch.inference_mode():
        frozen = nn.Linear(4, 2)
    warm_start(frozen, old[0], resize=True)
    assert torch.equal(frozen.weight[:, :3], old[0].weight)


def test_swapping_a_modules_own_weights():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = weights(module)
    warm_start(module, module, rename={"0": "1", "1": "0"})
    assert torch.equal(module[0].weight, before["1.weight"]) and torch.equal(module[1].weight, before["0.weight"])


@pytest.mark.slow
def test_a_fully_sharded_module():
    code = """
        import torch, savegame
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        old, new = torch.nn.Linear(3, 4), torch.nn.Linear(5, 4)
        fully_shard(new, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        savegame.warm_start(new, old, resize=True, zero_new_inputs=True)
        x = torch.randn(2, 5)
        torch.testing.assert_close(new(x), old(x[:, :3]))
        dist.destroy_process_group()
    """
    run_code(code, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"module": {}}, "must be a torch.nn.Module"),
        ({"module": nn.Linear(1, 1, device="meta")}, "meta device"),
        ({"module": nn.Tanh()}, "no weights"),
        ({"source": 3}, "source must be"),
        ({"item": 3}, "item must be"),
        ({"include": [1]}, "include must be"),
        ({"rename": ["a", "b"]}, "rename must be"),
        ({"rename": {"a": "*"}}, r"more \*"),
        ({"zero_new_inputs": True}, "needs resize=True"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        warm_start(**{"module": Policy(), "source": Policy(), **options})
