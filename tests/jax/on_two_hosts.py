"""Scenarios for two processes with two devices each, which share one start: `on_two_hosts.py ROOT`."""

import json
import logging
import os
import signal
import sys
import traceback
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import savegame
from benchmarks import jax_loopback
from savegame import Checkpointer, Run, per_rank
from savegame.run import stored
from savegame.store import fs
from tests.support import flip_bit

WHOLE = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)
SPECS = {
    "rows": P(("host", "chip")),
    "interleaved": P(("chip", "host")),
    "grid": P("host", "chip"),
    "by host": P(None, "host"),
    "by chip": P("chip"),
    "replicated": P(),
}


def _put(values, spec=SPECS["rows"], order=slice(None)):
    mesh = Mesh(np.array(jax.devices()[order]).reshape(2, 2), ("host", "chip"))
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, spec), lambda index: values[index])


def _assert_holds(array, values, like=None):
    assert array.shape == values.shape and array.dtype == values.dtype
    assert like is None or array.sharding == like.sharding
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == values[shard.index].tobytes()


def _save(directory, state, step=1):
    with Checkpointer(directory, state) as ckpt:
        ckpt.save(step)
    return Run(directory).latest


def _resume(directory, state):
    with Checkpointer(directory, state) as ckpt:
        ckpt.resume()
    return ckpt.resumed


def _barrier():
    multihost_utils.sync_global_devices("scenario")


def every_sharding_is_stored_once_and_restores_into_every_other(directory, rank):
    for title, mark in ("unmarked", lambda item: item), ("own", per_rank):
        saved = {name: _put(WHOLE + at, spec) for at, (name, spec) in enumerate(SPECS.items())}
        checkpoint = _save(directory / title, {"item": mark(saved)})
        stored_bytes = sum(file.size for name, file in stored(checkpoint).manifest.files() if name == "item")
        assert len(SPECS) <= stored_bytes / WHOLE.nbytes < len(SPECS) + 0.9
        for spec in SPECS.values():
            live = {name: _put(0 * WHOLE, spec) for name in SPECS}
            like = live["rows"]
            assert _resume(directory / title, {"item": mark(live)}).exact
            for at, name in enumerate(SPECS):
                _assert_holds(live[name], WHOLE + at, like)
                assert np.array_equal(checkpoint.load("item", rank=rank)[name], WHOLE + at)


def a_process_reads_only_its_own_shards(directory, rank):
    _save(directory, {"item": {"w": _put(WHOLE)}})
    opened, real = [], fs.open_read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fs, "open_read", lambda path: opened.append(str(path)) or real(path))
        _resume(directory, {"item": {"w": _put(0 * WHOLE)}})
    assert {Path(path).parent.name for path in opened if "item" in Path(path).name} == {f"rank-{rank}"}


def odd_arrays_come_back(directory, rank):
    def make(seed):
        values = (WHOLE + seed).astype(jnp.bfloat16)
        twice = _put(WHOLE * seed)
        local = NamedSharding(Mesh(np.array(jax.local_devices()), ("chip",)), P("chip"))
        return {
            "narrow": _put(values, SPECS["grid"], order=slice(None, None, -1)),
            "keys": jax.random.wrap_key_data(_put(WHOLE[:, :2].astype(np.uint32) + seed)),
            "small": _put(np.arange(4, dtype=np.int32) + seed),
            "empty": _put(np.zeros((4, 0), np.float32)),
            "twice": twice,
            "params": {"twice": twice},
            "on one device": jax.device_put(WHOLE + seed, jax.local_devices()[1]),
            "on its devices": jax.device_put(np.tile(WHOLE + seed, (200, 1)), local),
        }

    saved, live = make(1), make(2)
    with Checkpointer(directory, {"item": saved}) as ckpt:
        saved["late"] = {name: saved[name] for name in ("narrow", "keys", "on one device", "on its devices")}
        ckpt.save(1)
    report = _resume(directory, {"item": live})
    assert report.exact and not report.changed
    for one, other in zip(jax.tree.leaves(live), jax.tree.leaves(saved), strict=True):
        assert (one.sharding, one.aval) == (other.sharding, other.aval)
        pair = [jax.random.key_data(x) if one.dtype == saved["keys"].dtype else x for x in (one, other)]
        ours, theirs = ([np.asarray(shard.data).tobytes() for shard in x.addressable_shards] for x in pair)
        assert ours == theirs


def only_changed_parts_are_written_and_donation_still_works(directory, rank):
    add = jax.jit(lambda buffer: buffer.at[0].add(1), donate_argnums=0)
    values = np.random.default_rng(0).random((4096, 2048), np.float32)
    for step in (1, 3):  # the second Checkpointer builds on what it has restored
        state = {"replay": jax.jit(jnp.copy)(_put(values)), "own": rank}
        with Checkpointer(directory, {"item": per_rank(state)}, keep_last=None) as ckpt:
            ckpt.resume()
            for number in (step, step + 1):
                address = state["replay"].addressable_data(0).unsafe_buffer_pointer()
                state["replay"] = add(state["replay"])
                if number > step:  # a save lies before it
                    assert state["replay"].addressable_data(0).unsafe_buffer_pointer() == address
                ckpt.save(number)
    first, *later = Run(directory).checkpoints
    assert all(stored(one).head.stats["bytes_written"] < values.nbytes / 7 for one in later) and len(later) == 3
    for one in (first, *later):
        values[0] += 1
        assert np.array_equal(one.load("item.replay"), values)


def an_nnx_model_and_what_no_item_holds_are_restored(directory, rank):
    class Learner:
        def __init__(self):
            self.model, self.target = nnx.Linear(64, 48, rngs=nnx.Rngs(0)), _put(0 * WHOLE)
            self.model.kernel.set_value(_put(0 * WHOLE))

        def state_dict(self):
            return {"model": nnx.state(self.model)}

        def load_state_dict(self, state):
            nnx.update(self.model, state["model"])

    learner = Learner()
    with Checkpointer(directory, {"learner": learner}) as ckpt:
        learner.model.kernel.set_value(_put(WHOLE))
        learner.target = _put(-WHOLE)
        ckpt.save(1)
    learner = Learner()
    assert _resume(directory, {"learner": learner}).exact
    _assert_holds(learner.model.kernel.get_value(), WHOLE)
    _assert_holds(learner.target, -WHOLE)


def replicas_that_differ_fail_the_save(directory, rank):
    for name, mark, spec in ("a", dict, P()), ("b", per_rank, P()), ("c", dict, P("chip")):
        with pytest.raises(savegame.SaveFailedError, match=r"item\.w differs between ranks 0 and 1"):
            _save(directory / name, {"item": mark({"w": _put(WHOLE + rank, spec)})})
        assert Run(directory / name).latest is None


def a_sharded_array_that_one_process_lacks_fails_the_save(directory, rank):
    for holder, problem in enumerate(["do not make up one array", "rank 0 has no such array"]):
        with pytest.raises(savegame.SaveFailedError, match=problem):
            _save(directory / str(holder), {"item": per_rank({"w": _put(WHOLE)} if rank == holder else {})})


def a_part_of_an_array_is_never_saved_for_the_whole(directory, rank):
    own, sharded = directory / str(rank), {"w": _put(WHOLE)}
    with pytest.raises(savegame.UnsupportedValueError, match=r"w: .*partly on devices of other processes"):
        savegame.save(own / "single", sharded)
    with pytest.raises(savegame.UnsupportedValueError, match=r"item\.w: .*partly on devices of other processes"):
        with Checkpointer(own / "alone", {"item": sharded}, distributed=False) as ckpt:
            ckpt.save(1)
    savegame.save(own / "replica", {"w": _put(WHOLE, P()), "v": _put(WHOLE, P("chip"))})
    assert all(np.array_equal(one, WHOLE) for one in savegame.load(own / "replica").values())
    elsewhere = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("chip",)), P("chip"))
    array = jax.make_array_from_callback(WHOLE.shape, elsewhere, lambda index: WHOLE[index], np.float32)
    with pytest.raises(savegame.UnsupportedValueError, match=r"item\.w: .*only on devices of other processes"):
        Checkpointer(directory / "elsewhere", {"item": {"w": array}})


def nan_or_damage_in_one_shard_sends_all_back(directory, rank):
    state, poisoned = {"params": {"w": _put(WHOLE)}}, np.where(WHOLE == WHOLE.max(), np.nan, WHOLE)
    with Checkpointer(directory, {"item": state}, keep_last=None) as ckpt:
        for step, values in enumerate([WHOLE + 1, WHOLE + 2, poisoned], 1):
            state["params"]["w"] = _put(values)
            ckpt.save(step)
    _, second, third = Run(directory).checkpoints
    assert stored(third).head.unhealthy == ["item.params.w"]
    if rank:
        flip_bit(second.path / "rank-1/item.params.safetensors")
    _barrier()
    assert _resume(directory, {"item": state}).step == 1
    _assert_holds(state["params"]["w"], WHOLE + 1)


def another_shape_is_refused(directory, rank):
    _save(directory, {"item": {"w": _put(WHOLE)}})
    with pytest.raises(savegame.StateMismatchError, match=r"saved \(64, 48\), live \(32, 48\)"):
        _resume(directory, {"item": {"w": _put(WHOLE[:32])}})


def a_warm_start_keeps_the_sharding(directory, rank):
    _save(directory, {"item": {"params": {"w": _put(WHOLE)}}})
    params = {"w": (like := _put(0 * WHOLE, SPECS["grid"]))}
    savegame.warm_start(params, directory)
    _assert_holds(params["w"], WHOLE, like)


def timers_and_scores_are_agreed_on(directory, rank):
    at, saved = types.SimpleNamespace(step=0), []
    with Checkpointer(directory, {"at": at}, every="1h" if rank else "0.02s", keep_last=None) as ckpt:
        while len(saved) < 3:
            _barrier()
            at.step += 1
            saved += [at.step] * ckpt.step(at.step)
        assert ckpt.step(at.step + 1, score=1.0 + 2 * rank)
    assert [one.step for one in Run(directory).checkpoints] == [*saved, at.step + 1]
    assert Run(directory).best.score == 2


def a_failure_in_one_process_is_raised_in_all(directory, rank):
    def refuse(*arguments, **options):
        raise PermissionError(13, "Permission denied")

    with Checkpointer(directory, {"item": {"w": _put(WHOLE)}}) as ckpt:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(savegame.SaveFailedError, match="on rank 1"):
            if rank:
                patch.setattr(fs, "create", refuse)
            ckpt.save(1)
            ckpt.wait()
        ckpt.save(2)
    assert [one.step for one in Run(directory).checkpoints] == [2]


def a_message_may_be_large(directory, rank):
    text = np.random.default_rng(0).bytes(5 << 20).hex()
    with Checkpointer(directory, {}) as ckpt:
        assert ckpt._coordinator.from_first(None if rank else text, "to send") == text


def jax_hears_of_sigterm_again_after_the_block(directory, rank):
    _save(directory, {})
    if rank:
        os.kill(os.getpid(), signal.SIGTERM)
    step = 0
    while not multihost_utils.reached_preemption_sync_point(step := step + 1):
        _barrier()


def a_shutdown_waits_for_the_last_save(directory, rank):
    """It comes last, since it ends the store."""
    with Checkpointer(directory, {"item": {"w": _put(WHOLE)}}) as ckpt:
        ckpt.save(1)
        jax.distributed.shutdown()
    assert Run(directory).latest.step == 1


def main(root):
    logging.basicConfig(level=logging.WARNING)
    jax_loopback.join()
    rank, only = jax.process_index(), os.environ.get("SCENARIOS", "")
    for name in (name for name in SCENARIOS if not only or name in only.split()):
        _barrier()
        try:
            globals()[name](Path(root, name), rank)
            failure = None
        except BaseException:
            failure = traceback.format_exc()
            print(f"rank {rank} failed {name}:\n{failure}", file=sys.stderr)
        Path(root, f"{name}.{rank}.json").write_text(json.dumps(failure))


SCENARIOS = [
    name
    for name, one in list(globals().items())
    if isinstance(one, types.FunctionType) and one.__module__ == __name__ and name[0] != "_" and name != "main"
]

if __name__ == "__main__":
    main(sys.argv[1])
