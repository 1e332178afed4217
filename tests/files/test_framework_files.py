"""The files that a framework's loggers write, and those that a script writes between its calls."""

import csv
import io
import zipfile

from tests.files.support import Script

SB3 = """
import gymnasium as gym, torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from savegame.integrations.sb3 import SavegameCallback

class Stop(BaseCallback):
    def _on_step(self):
        stop(self.num_timesteps)
        return True

env = Monitor(gym.make("CartPole-v1"), "monitor.csv")
model = PPO("MlpPolicy", env, 0.01, n_steps=16, batch_size=16, n_epochs=1, seed=0, policy_kwargs={"net_arch": [8]})
model.set_logger(configure("logs", ["csv", "tensorboard"]))
held = open("held.txt", "w")
for part in range(4):
    model.learn(48, [SavegameCallback("run", every=32), Stop()], reset_num_timesteps=False)
    model.save(f"part{part}")
    torch.save(model.policy.state_dict(), f"part{part}.pt")
    with open("sums.txt", "a") as file:
        for one in (file, held):
            print(part, sum(weight.sum().item() for weight in model.policy.parameters()), file=one, flush=True)
"""


def table(content, *clocks):
    return [
        {name: value for name, value in row.items() if name not in clocks}
        for row in csv.DictReader(io.StringIO(content.decode()))
    ]


def outputs_of_sb3(script):
    import torch
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {name: script.read(name) for name in ("sums.txt", "held.txt")}
    for part in range(4):
        zipped = zipfile.ZipFile(script.folder / f"part{part}.zip").read("policy.pth")
        for name, content in (("zip", zipped), ("pt", script.read(f"part{part}.pt"))):
            found[name, part] = [weight.tolist() for weight in torch.load(io.BytesIO(content)).values()]
    found["progress"] = table(script.read("logs/progress.csv"), "time/fps", "time/time_elapsed", "time/iterations")
    found["monitor"] = table(script.read("monitor.csv").partition(b"\n")[2], "t")
    events = EventAccumulator(str(script.folder / "logs"), purge_orphaned_data=False).Reload()
    found["board"] = [(event.step, event.value) for event in events.Scalars("train/loss")]
    return found


def test_sb3_keeps_its_earlier_snapshots_and_its_logs(tmp_path):
    straight, killed = Script(tmp_path / "straight", SB3), Script(tmp_path / "killed", SB3)
    straight.finish()
    expected = outputs_of_sb3(straight)
    killed.kill(100)  # resumes between two calls
    killed.kill(185)  # and this one within a call
    for _ in range(2):
        assert "inexact" not in killed.finish().stderr
        for name, value in outputs_of_sb3(killed).items():
            assert value == expected[name], name


LIGHTNING = """
import lightning as L, torch
from savegame.integrations.lightning import SavegameCallback

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        stop(self.global_step)
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        if self.global_step in (3, 12):
            self.log(f"rare{self.global_step}", 1.0)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

torch.manual_seed(0)
logger = L.pytorch.loggers.CSVLogger("logs", version=0)
quiet = dict(enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
callbacks = [SavegameCallback("run", every=10)]
trainer = L.Trainer(max_epochs=5, logger=logger, log_every_n_steps=1, callbacks=callbacks, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(4, 1)))
"""


def test_lightnings_csv_logger_goes_on_with_its_file(tmp_path):
    straight, killed = Script(tmp_path / "straight", LIGHTNING), Script(tmp_path / "killed", LIGHTNING)
    straight.finish()
    killed.kill(14)
    killed.finish()
    name = "logs/lightning_logs/version_0/metrics.csv"
    assert killed.read(name).decode() == straight.read(name).decode()


RANKS = """
import torch.distributed as dist
from savegame.checkpointer import baseline_of
from savegame.run import stored
dist.init_process_group("gloo")
rank = int(os.environ["RANK"])
config = {"rank": rank}
own, common = open(f"rank{rank}.log", "a"), open("common.log", "w")
dist.barrier()
loop = savegame.resumable(range(30), "run", every=10)
for step in loop:
    for file in (own, common)[: 2 - rank]:
        print(step, file=file, flush=True)
    if step == 14 and not loop.resumed:
        loop.checkpointer.wait()
        dist.barrier()
        os._exit(0)
    if step == 29:
        assert not baseline_of(loop.checkpointer).since(stored(loop.resumed.checkpoint).head.givens).is_edited
"""


def test_each_rank_has_its_own_logs_and_its_number_is_no_edit(tmp_path):
    script = Script(tmp_path, RANKS, ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"))
    script.finish()
    script.finish()
    for name in ("rank0.log", "rank1.log", "common.log"):
        assert list(map(int, script.read(name).split())) == list(range(30)), name
