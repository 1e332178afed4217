"""Training loops in plain torch, each killed and resumed in processes of its own."""

import collections
import os

import pytest
import torch
from torch import nn

import savegame
from tests.gpu.device import CUDA, DEVICE, graphed
from tests.gpu.support import assert_resumes_exactly, descend, mlp, noise, straight_and_resumed, train


def mixed_precision_with_fused_adam(directory, kill):
    net = mlp()
    optimizer, scaler = torch.optim.Adam(net.parameters(), fused=True), torch.amp.GradScaler(DEVICE, growth_interval=4)

    def advance(step):
        with torch.autocast(DEVICE, torch.float16):
            loss = net(noise(64, 32)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return train(directory, kill, {"net": net, "optimizer": optimizer, "scaler": scaler}, advance, net.state_dict)


def ring_and_generator(directory, kill):
    net, generator, rows, new = mlp(), torch.Generator(DEVICE).manual_seed(3), 80_000, 5000
    optimizer = torch.optim.Adam(net.parameters())
    obs, done = torch.zeros(rows, 32, device=DEVICE), torch.zeros(rows, dtype=torch.bool, device=DEVICE)
    buffer = {"obs": obs, "done": done, "count": 0}

    def advance(step):
        at = buffer["count"] % rows
        obs[at : at + new].normal_(generator=generator)
        done[at : at + new] = obs[at : at + new, 0] > 1
        buffer["count"] += new
        descend(optimizer, net(obs[torch.randint(min(buffer["count"], rows), (64,), device=DEVICE)]))

    ring = savegame.Ring(buffer, arrays=("obs", "done"), written=lambda: buffer["count"])
    state = {"net": net, "optimizer": optimizer, "generator": generator, "buffer": ring}
    return train(directory, kill, state, advance, lambda: {**net.state_dict(), "obs": obs, "done": done})


def env_major_buffer(directory, kill):
    net, buffer = mlp(), torch.zeros(128, 1024, 32, device=DEVICE)
    optimizer = torch.optim.Adam(net.parameters())

    def advance(step):
        buffer[:, step].normal_()
        descend(optimizer, net(buffer[:, torch.randint(step + 1, ()).item()]))

    state = {"net": net, "optimizer": optimizer, "buffer": buffer}
    return train(directory, kill, state, advance, lambda: {**net.state_dict(), "buffer": buffer})


def channels_last_and_lstm(directory, kill):
    eyes = nn.Sequential(nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten())
    net = nn.ModuleList([eyes.to(memory_format=torch.channels_last), nn.LSTM(576, 32)]).to(DEVICE)
    optimizer = torch.optim.AdamW(net.parameters())

    def advance(step):
        frames = noise(8, 4, 8, 8).contiguous(memory_format=torch.channels_last)
        descend(optimizer, net[1](eyes(frames)[None])[0])

    return train(directory, kill, {"net": net, "optimizer": optimizer}, advance, net.state_dict)


def deque_of_tensors(directory, kill):
    net, memory = mlp(), collections.deque(maxlen=600)
    optimizer = torch.optim.Adam(net.parameters())

    def advance(step):
        memory.extend((noise(32), step) for _ in range(100))
        descend(optimizer, net(torch.stack([obs for obs, _ in list(memory)[::7]])))

    return train(directory, kill, {"net": net, "optimizer": optimizer, "memory": memory}, advance, net.state_dict)


def graphed_update(net, optimizer):
    def update():
        net(noise(64, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return graphed(update)


def graph_captured_before_the_resume(directory, kill):
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters(), capturable=CUDA)
    replay = graphed_update(net, optimizer)
    return train(directory, kill, {"net": net, "optimizer": optimizer}, lambda step: replay(), net.state_dict)


def graph_with_a_tensor_learning_rate(directory, kill):
    net, rate = mlp(), torch.tensor(1e-3, device=DEVICE)
    optimizer = torch.optim.Adam(net.parameters(), lr=rate, capturable=CUDA)
    replay = graphed_update(net, optimizer)

    def advance(step):
        assert optimizer.param_groups[0]["lr"] is rate, "the graph reads the tensor that it was captured with"
        rate.mul_(0.95)
        replay()

    return train(directory, kill, {"net": net, "optimizer": optimizer}, advance, net.state_dict)


def compiled(directory, kill):
    net = mlp()
    fast = torch.compile(net, mode="reduce-overhead") if CUDA else torch.compile(net, backend="eager")
    optimizer = torch.optim.Adam(net.parameters())
    state = {"net": fast, "optimizer": optimizer}
    return train(directory, kill, state, lambda step: descend(optimizer, fast(noise(64, 32))), net.state_dict)


def data_parallel(directory, kill):
    net = nn.DataParallel(mlp(), device_ids=[0])
    optimizer = torch.optim.Adam(net.parameters())
    state = {"net": net, "optimizer": optimizer}
    return train(directory, kill, state, lambda step: descend(optimizer, net(noise(64, 32))), net.state_dict)


def fsdp2_on_one_rank(directory, kill):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    meeting = f"file://{directory}.{os.getpid()}"
    torch.distributed.init_process_group("nccl" if CUDA else "gloo", init_method=meeting, rank=0, world_size=1)
    net = fully_shard(mlp(), mesh=init_device_mesh(DEVICE, (1,)))
    optimizer = torch.optim.Adam(net.parameters())

    def weights():
        return {name: shard.full_tensor() for name, shard in net.state_dict().items()}

    state = {"net": net, "optimizer": optimizer}
    outcome = train(directory, kill, state, lambda step: descend(optimizer, net(noise(64, 32))), weights)
    torch.distributed.destroy_process_group()
    return outcome


def device_first_used_after_the_resume(directory, kill):
    """Until CUDA starts, torch queues `manual_seed`, and runs it after everything else that was queued."""
    torch.manual_seed(7)
    total = torch.zeros(8)
    assert not torch.cuda.is_initialized()
    return train(directory, kill, {"total": total}, lambda step: total.add_(noise(8).cpu()), lambda: {"total": total})


@pytest.mark.parametrize(
    "training",
    [
        mixed_precision_with_fused_adam,
        ring_and_generator,
        env_major_buffer,
        channels_last_and_lstm,
        deque_of_tensors,
        graph_captured_before_the_resume,
        graph_with_a_tensor_learning_rate,
        compiled,
        data_parallel,
        fsdp2_on_one_rank,
        device_first_used_after_the_resume,
    ],
)
def test_killed_and_resumed_it_ends_as_a_straight_run(tmp_path, training):
    assert_resumes_exactly(training, tmp_path)


def rnn_with_dropout(directory, kill):
    net = nn.LSTM(16, 32, num_layers=2, dropout=0.3).to(DEVICE)
    optimizer = torch.optim.Adam(net.parameters())
    state = {"net": net, "optimizer": optimizer}
    return train(directory, kill, state, lambda step: descend(optimizer, net(noise(5, 8, 16))[0]), net.state_dict)


def test_the_dropout_state_of_a_cudnn_rnn_is_restored_or_reported(tmp_path):
    straight, resumed = straight_and_resumed(rnn_with_dropout, tmp_path)
    if resumed.exact:
        assert resumed.digests == straight.digests
    else:
        assert CUDA and "dropout" in resumed.report
