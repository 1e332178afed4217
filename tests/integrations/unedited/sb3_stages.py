"""A loop of its own, two calls on one model, and a second model. All write to one log."""

import torch
from stable_baselines3 import A2C, DQN


def note(*values):
    with open("log.txt", "a") as log:
        print(*values, file=log)
    tick()
    return True


first = A2C("MlpPolicy", "CartPole-v1", n_steps=2, seed=0)
optimizer = torch.optim.SGD(first.policy.parameters(), 0.1)
for step in range(4):
    optimizer.zero_grad()
    first.policy.predict_values(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    note("pretraining", step)
for_first = {"callback": lambda *_: note("first", first.num_timesteps), "reset_num_timesteps": False}
first.learn(4, **for_first)
first.learn(4, **for_first)
second = DQN("MlpPolicy", "CartPole-v1", buffer_size=20, learning_starts=2, train_freq=2, batch_size=2, seed=1)
second.learn(10, lambda *_: note("second", second.num_timesteps))
with open("log.txt") as file:
    torch.save([first.policy.state_dict(), second.policy.state_dict(), file.read()], "result.pt")
