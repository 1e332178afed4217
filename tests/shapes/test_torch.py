"""torch's programs, stopped in mid-epoch and in mid-episode."""

import pytest

from tests.shapes.rig import trial

HEAD = """
import gymnasium as gym
import numpy as np
import torch
from tqdm import tqdm, trange

torch.manual_seed(0)
np.random.seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 2))
optimizer = torch.optim.Adam(net.parameters())
data = torch.randn(12, 4)
"""
PROGRAMS = {
    "accumulation": """
def train(epoch):
    net.train()
    bar = tqdm(torch.randperm(12).split(3), desc=f"epoch {epoch}")
    for index, rows in enumerate(bar):
        with torch.autocast("cpu"):
            loss = net(data[rows]).square().mean()
        loss.backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
        bar.set_postfix(loss=loss.item())
        tick(loss.item())
    return loss.item()

@torch.no_grad()
def evaluate():
    net.eval()
    with torch.autocast("cpu"):
        for at in trange(3):
            out = net(data)
            tick(out.requires_grad, out.dtype, out.sum().item())

for epoch in LOOP(range(2)):
    print(train(epoch))
    evaluate()
    print(torch.is_grad_enabled(), net(data).dtype)
""",
    "episodes": """
env = gym.make("CartPole-v1", max_episode_steps=3)
env.reset(seed=0)
for turn in LOOP(range(2)):
    obs, done, rows = env.reset()[0], False, []
    net.eval()
    with torch.inference_mode():
        while not done:
            rows.append(obs)
            obs, _, ended, cut, _ = env.step(int(net(torch.tensor(obs)[None]).argmax()))
            done = ended or cut
            tick(obs, torch.is_inference_mode_enabled())
    inner = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        inner.zero_grad()
        net(torch.tensor(np.array(rows))).square().mean().backward()
        inner.step()
        tick(net[0].weight.sum().item())
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_is_done_twice(tmp_path, name):
    assert trial(tmp_path, HEAD + PROGRAMS[name]).assert_exact().within >= 8


def test_an_episode_whose_graph_awaits_its_backward_pass_is_not_cut(tmp_path):
    source = """
for episode in LOOP(range(3)):
    terms = []
    for step in range(3):
        terms.append(net(data).mean())
        tick(terms[-1].item())
    optimizer.zero_grad()
    sum(terms).backward()
    optimizer.step()
"""
    assert trial(tmp_path, HEAD + source).assert_exact().within == 0
