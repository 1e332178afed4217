"""Scenarios for two ranks with FSDP2 and DTensors. Some leave checkpoints for other rank counts."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import savegame
from savegame import Checkpointer, Run, per_rank
from tests.ranks.rigs import learner, train, whole
from tests.support import assert_same, flip_bit


def _mesh():
    return init_device_mesh("cpu", (2,))


def _grids(mesh, fill):
    """The last is large enough to be cut into parts."""
    cases = {"rows": ((5, 3), Shard(0)), "columns": ((4, 7, 2), Shard(1)), "copies": ((3,), Replicate())}
    cases |= {"scalar": ((), Replicate()), "empty": ((0, 2), Shard(0)), "large": ((701, 1001), Shard(1))}
    values = {
        name: fill * (1 + torch.arange(np.prod(shape)).reshape(shape).float()) for name, (shape, _) in cases.items()
    }
    return values, {name: distribute_tensor(values[name].clone(), mesh, [cases[name][1]]) for name in cases}


def saving_does_not_change_training(directory, rank):
    reference = learner(0, _mesh())
    train(reference, range(4), rank)
    state = learner(0, _mesh())
    with Checkpointer(directory / "run", state, keep_last=None) as ckpt:
        ckpt.save(0)
        assert not state["optimizer"].state
        for step in range(4):
            train(state, [step], rank)
            with torch.no_grad():
                state["model"](torch.ones(1, 5))  # as in a rollout, this leaves the root's parameters gathered
            ckpt.save(step + 1)
    assert_same(whole(state), expected := whole(reference))
    if rank == 0:
        torch.save(expected, directory / "whole.pt")

    for start in (0, 2):
        state = learner(1, _mesh())
        with Checkpointer(directory / f"from-{start}", state) as ckpt:
            assert ckpt.resume(start_from=Run(directory / "run").at(start)) == start and ckpt.resumed.exact
        train(state, range(start, 4), rank)
        assert_same(whole(state), expected)


def owners_write_their_shards_and_nothing_is_gathered(directory, rank):
    from torch.distributed.tensor.debug import CommDebugMode

    state = learner(0, _mesh())
    train(state, [0], rank)
    with CommDebugMode() as communication, Checkpointer(directory, state, keep_last=None) as ckpt:
        ckpt.save(1)
        ckpt.resume()
        ckpt.save(2)
    assert communication.get_total_counts() == 0
    first, second = Run(directory).checkpoints
    stored = load_file(first.path / f"rank-{rank}/model.safetensors")
    assert_same(stored["first.weight"], state["model"].first.weight.to_local().data)
    assert ("scale" in stored, "head.weight" in stored) == (rank == 0, rank == 0)
    for name in ("model", "optimizer"):
        assert (first.path / f"rank-{rank}/{name}.safetensors").samefile(
            second.path / f"rank-{rank}/{name}.safetensors"
        )


def a_plain_checkpoint_loads_into_shards(directory, rank):
    plain = learner(0)
    train(plain, range(2))
    if rank == 0:
        with Checkpointer(directory, plain, distributed=False) as ckpt:
            ckpt.save(2)
    dist.barrier()
    state = learner(1, _mesh())
    with Checkpointer(directory, state) as ckpt:
        assert ckpt.resume() == 2 and ckpt.resumed.changed == {"ranks": (1, 2)}
    assert_same(whole(state), whole(plain))
    train(state, [2], rank)


def any_placement_loads_into_any_other(directory, rank):
    values, grids = _grids(mesh := _mesh(), 1)
    with Checkpointer(directory, {"grids": grids}) as ckpt:
        ckpt.save(1)
    for placement in (Shard(0), Shard(-1), Replicate()):
        live = {
            name: distribute_tensor(torch.zeros_like(value), mesh, [placement if value.dim() else Replicate()])
            for name, value in values.items()
        }
        Run(directory).latest.restore({"grids": (holder := dict(live))})
        assert all(holder[name] is live[name] for name in live)
        assert_same({name: one.full_tensor() for name, one in live.items()}, values)


def dtensors_restore_in_every_kind_of_item(directory, rank):
    class Clearing:
        def __init__(self, tensor):
            self.tensor = tensor

        def state_dict(self):
            return {"tensor": self.tensor}

        def load_state_dict(self, state):
            self.tensor.zero_().add_(state["tensor"])

    def build(fill):
        tensors = [distribute_tensor(base * fill + n, mesh, [Shard(0)], src_data_rank=None) for n in range(3 + 256)]
        items = {"bare": tensors[0], "twin": tensors[0], "object": Clearing(tensors[1]), "late": tensors[2]}
        return tensors, {**items, "averages": tensors[3:]}

    mesh, base = _mesh(), torch.arange(3.0)
    expected, state = build(1)
    with Checkpointer(directory, state) as ckpt:
        ckpt.save(1)
    tensors, state = build(5)
    with Checkpointer(directory, state) as ckpt:
        ckpt.resume(allow_new=["late"])
    assert_same([one.to_local() for one in tensors], [one.to_local() for one in expected])


def hybrid_sharding_writes_each_shard_once(directory, rank):
    state = learner(0, init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards")))
    train(state, [0], rank)
    with Checkpointer(directory, state) as ckpt:
        ckpt.save(1)
        state["model"].first.bias.data.to_local()[0] += rank
        ckpt.save(2)
        with pytest.raises(savegame.SaveFailedError, match=r"model\.first\.bias differs between ranks 0 and 1"):
            ckpt.wait()
        assert ckpt.resume() == 1
    assert not (Run(directory).latest.path / "rank-1/model.safetensors").exists()


def damage_or_nan_in_one_shard_sends_all_ranks_back(directory, rank):
    state, history = learner(0, _mesh()), []
    with Checkpointer(directory, state) as ckpt:
        for step in (1, 2, 3):
            train(state, [step], rank)
            history.append(whole(state))
            if step == 3 and rank:
                state["model"].first.weight.data.to_local()[0] = float("inf")
            ckpt.save(step)
        ckpt.wait()
        if rank == 0:
            flip_bit(Run(directory).at(2).path / "rank-1/optimizer.safetensors")
        dist.barrier()
        assert ckpt.resume() == 1
    assert_same(whole(state), history[0])


def what_cannot_be_sharded_is_refused(directory, rank):
    mesh = _mesh()
    shard = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    cases = {
        "Partial placement": {"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])},
        "Make them separate items": {"model": per_rank(shard)},
    }
    for message, state in cases.items():
        with pytest.raises(savegame.UnsupportedValueError, match=message):
            Checkpointer(directory, state)
    with pytest.raises(savegame.UnsupportedValueError, match="holds only a shard"):
        savegame.save(directory / str(rank), {"shard": shard})
    with Checkpointer(directory, {"shard": shard, "lazy": {"average": shard * 2}}) as ckpt:
        ckpt.save(1)
    longer = distribute_tensor(torch.ones(5), mesh, [Shard(0)])
    with Checkpointer(directory, {"shard": longer, "lazy": {}}) as ckpt:
        with pytest.raises(savegame.StateMismatchError, match=r"(?s)saved \(4,\), live \(5,\).*no live DTensor"):
            ckpt.resume()
