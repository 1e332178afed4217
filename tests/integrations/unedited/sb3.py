import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

rollouts = []


class Curriculum(BaseCallback):
    def _on_training_start(self):
        self.level = 0

    def _on_rollout_start(self):
        self.level += 1
        rollouts.append(self.num_timesteps)
        self.model.ent_coef = 0.01 * self.level
        tick()

    def _on_step(self):
        return True


model = PPO("MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1, seed=0)
model.learn(80, Curriculum())
for _ in range(3):  # it only evaluates
    model.env.step(model.predict(model.env.reset())[0])
torch.save([model.policy.state_dict(), rollouts], "result.pt")
