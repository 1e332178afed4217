"""Settings, and the summaries at the start and the end."""

import argparse
import enum
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

import savegame
from savegame.listeners import Logger
from tests.logs.support import events
from tests.support import run_code


@dataclass
class Env:
    name: str = "pong"


@dataclass
class Config:
    lr: float = 0.1
    sizes: tuple = (64, 64)
    env: Env = field(default_factory=Env)


class Algorithm(enum.Enum):
    DQN = 1


def start(run, config=None, step=None, **options):
    logger = Logger(config, **options)
    with savegame.Checkpointer(run, {"w": np.zeros(1)}, listeners=[logger]) as ckpt:
        ckpt.resume(allow_new=["seed"])
        if step:
            logger.log({"loss": 0.25}, step)
            logger.log({"return": 7}, step, "eval")
            ckpt.save(step, score=7)
    return logger


def stored(run):
    return json.loads((run / "logs/config.json").read_text())


@pytest.mark.parametrize(
    "config",
    [
        {"lr": 0.1, "sizes": (64, 64), "env": {"name": "pong"}},
        Config(),
        argparse.Namespace(lr=np.float64(0.1), sizes=np.array([64, 64]), env=Env()),
        OmegaConf.create({"lr": 0.1, "sizes": [64, "${sizes[0]}"], "env": {"name": "pong"}}),
        OmegaConf.structured(Config),
    ],
    ids=["dict", "dataclass", "argparse", "OmegaConf", "structured"],
)
def test_a_config_is_stored_with_the_run(tmp_path, config):
    start(tmp_path, config)
    assert stored(tmp_path) == {"lr": 0.1, "sizes": [64, 64], "env": {"name": "pong"}}


def test_what_omegaconf_cannot_resolve_stays_as_written(tmp_path):
    start(tmp_path, OmegaConf.create({"a": 1, "b": "${a}", "out": "${hydra:run.dir}", "group": {"todo": "???"}}))
    assert stored(tmp_path) == {"a": 1, "b": 1, "out": "${hydra:run.dir}", "group": {"todo": "???"}}


def test_odd_values_become_text_that_is_the_same_at_the_next_start(tmp_path):
    def config():
        loop = []
        loop.append(loop)
        odd = {"path": Path("a"), "kind": Algorithm.DQN, "class": Env, "object": object(), "set": {"b", "a"}}
        return {**odd, "schedule": lambda x: x, "nan": math.nan, 3: np.dtype("float32"), "loop": loop}

    first = config()
    start(tmp_path, first)
    assert start(tmp_path, config()).changed == {}
    settings = stored(tmp_path)
    assert [settings[name] for name in ("path", "kind", "set", "3")] == ["a", "DQN", ["a", "b"], "float32"]
    assert settings["class"].endswith(".Env")


def test_changed_settings_are_listed_on_resume(tmp_path, caplog):
    assert start(tmp_path, {"lr": 0.1, "env": {"name": "pong", "seed": 1}, "old": 1}, 10).changed == {}
    logger = start(tmp_path, {"lr": 0.2, "env": {"name": "pong", "seed": 2}, "new": None})
    changed = {"lr": (0.1, 0.2), "env.seed": (1, 2), "old": (1, "(not set)"), "new": ("(not set)", None)}
    assert logger.changed == changed
    assert "lr: 0.1 -> 0.2\n  env.seed: 1 -> 2" in caplog.text
    assert events(tmp_path, "start")[-1]["changed"] == {name: list(pair) for name, pair in changed.items()}
    start(tmp_path)
    assert stored(tmp_path)["lr"] == 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": "runs/pong"}, "config must be a dict"),
        ({"name": 3}, "name must be a string"),
        ({"tags": [1]}, "tags must be a name or a list"),
        ({"tensorboard": "logs"}, "tensorboard must be True or False"),
        ({"wandb": "project"}, "wandb must be True or a dict"),
        ({"model_artifact": True}, "model_artifact must be a name"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(TypeError, match=message):
        Logger(**options)


def test_summaries(tmp_path, capsys):
    start(tmp_path, Config(), 1000, name="[red]pong\x1b[2J", tags=["a", "b"])
    text = " ".join(capsys.readouterr().err.split())
    assert "\x1b" not in text
    for part in (
        r"[red]pong\x1b[2J starts",
        f"folder {tmp_path}",
        "config lr=0.1 sizes=[64, 64] env.name=pong",
        "tags a, b",
        "finished",
        "best 7 at step 1,000",
        "saves 1, which wrote",
        "train loss=0.25 eval return=7",
    ):
        assert part in text
    start(tmp_path, Config(lr=1.0))
    text = " ".join(capsys.readouterr().err.split())
    assert "resumes at step 1,000" in text and "changed lr" in text
    start(tmp_path, summary=False)
    assert "resumes" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KeyError(), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "finished"),
        (SystemExit(2), "failed"),
    ],
)
def test_the_end_is_recorded(tmp_path, error, status):
    with pytest.raises(type(error)), savegame.Checkpointer(tmp_path, {}, listeners=[Logger()]) as ckpt:
        ckpt.resume()
        raise error
    assert events(tmp_path, "end")[0]["status"] == status


def test_a_missing_package_names_its_extra_and_the_rest_needs_none(tmp_path):
    result = run_code(
        """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "av", "wandb", "tensorboard", "omegaconf"]))
        import numpy as np
        import savegame
        from savegame.listeners import Logger

        logger = Logger({"a": 1})
        savegame.Checkpointer(sys.argv[1], {}, listeners=[logger]).resume()
        logger.log({"a": 1}, 1)
        video = lambda: logger.log_video(np.zeros((1, 8, 8, 3)), 1)
        for call in (lambda: Logger(wandb=True), lambda: Logger(tensorboard=True), video):
            try:
                call()
            except ImportError as error:
                print(error)
        raise KeyError("with no `with` block")
        """,
        tmp_path,
        returncode=1,
    )
    assert [line.partition("extra ")[2] for line in result.stdout.splitlines()] == [
        "'wandb': pip install wandb",
        "'tensorboard': pip install tensorboard",
        "'video': pip install av",
    ]
    assert "failed with KeyError" in result.stderr
