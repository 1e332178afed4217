"""The stand-in for LeRobot's logger."""

import signal

import av
import numpy as np
import pytest
from omegaconf import OmegaConf

import savegame
from savegame.integrations.lerobot import Logger
from tests.logs.support import events, offline, recorded, series, steps
from tests.support import run_code, run_python


def config(**changes):
    wandb = {"enable": False, "project": "robots", "entity": "lab", "notes": "a note"}
    base = {"seed": 7, "fps": 10, "env": {"name": "pusht"}, "save_model": True, "save_buffer": True, "wandb": wandb}
    return OmegaConf.merge(base, changes)


class Thing:
    def __init__(self, text):
        self.text = text

    def save(self, path):
        path.write_text(self.text)


def files(run):
    return {str(path.relative_to(run)): path.read_text() for path in run.glob("[mb][ou][df]*/*")}


def test_a_local_run_keeps_metrics_videos_and_files(tmp_path, capsys, caplog):
    handler = signal.getsignal(signal.SIGTERM)
    logger = Logger(tmp_path, "job", config())
    assert signal.getsignal(signal.SIGTERM) is handler
    for step in (1, 2):
        logger.log_dict({"loss": 0.5, "per_episode": [1, 2]}, step)
    logger.log_dict({"pc_success": 80.0}, 2, mode="eval")
    logger.log_video(np.zeros((3, 3, 32, 48), np.uint8), 2, mode="eval")
    logger.save_model(Thing("policy at 2"), 2)
    logger.save_buffer(Thing("buffer at 2"), identifier="early")
    logger.finish(Thing("policy"), Thing("buffer"))
    assert files(tmp_path) == {
        "models/2.pt": "policy at 2",
        "models/final.pt": "policy",
        "buffers/early.pkl": "buffer at 2",
        "buffers/final.pkl": "buffer",
        "buffers/buffer.pkl": "buffer",
    }
    assert (series(tmp_path, "train/loss"), series(tmp_path, "eval/pc_success")) == ([(1, 0.5), (2, 0.5)], [(2, 80)])
    assert caplog.text.count("Not logged: train/per_episode") == 1
    with av.open(str(tmp_path / "logs/videos/eval-video-step-000000002.mp4")) as container:
        stream = container.streams.video[0]
        assert (stream.frames, stream.height, stream.width, stream.average_rate) == (3, 32, 48, 10)
    text = capsys.readouterr().err
    assert "job starts" in text and "env:pusht, seed:7" in text and "job finished" in text


@pytest.mark.parametrize(
    ("model", "buffer", "expected"),
    [
        (False, False, []),
        (True, False, ["models/final.pt"]),
        (False, True, ["buffers/buffer.pkl", "buffers/final.pkl"]),
    ],
)
def test_finish_saves_what_the_config_says(tmp_path, model, buffer, expected):
    Logger(tmp_path, "job", config(save_model=model, save_buffer=buffer)).finish(Thing(""), Thing(""))
    assert sorted(files(tmp_path)) == expected


@pytest.mark.parametrize(
    "wandb", [{"enable": False}, {"enable": True, "project": None}, {"enable": True, "entity": ""}]
)
def test_it_is_local_unless_wandb_has_all_three(tmp_path, wandb, caplog):
    with Logger(tmp_path, "job", config(wandb=wandb)):
        pass
    assert events(tmp_path, "start")[0]["wandb_id"] is None
    assert ("needs a project and an entity" in caplog.text) == wandb["enable"]


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    class Broken:
        def save(self, path):
            path.write_text("half")
            raise OSError("No space left on device")

    with Logger(tmp_path, "job", {}) as logger:
        logger.save_model(Thing("good"), "best")
        with pytest.raises(OSError, match="No space"):
            logger.save_model(Broken(), "best")
        with pytest.raises(ValueError, match="identifier"):
            logger.save_model(Thing(""), "../up")
        with pytest.raises(TypeError, match=r"save\(path\)"):
            logger.save_model(object(), 1)
    assert files(tmp_path) == {"models/best.pt": "good"}


def test_a_buffer_may_save_a_folder(tmp_path):
    class Folder(Thing):
        def save(self, path):
            path.mkdir()
            (path / self.text).touch()

    with Logger(tmp_path, "job", {}) as logger:
        logger.save_buffer(Folder("old"), 1)
        logger.save_buffer(Folder("new"), 1)
    assert sorted(path.name for path in (tmp_path / "buffers").rglob("*")) == ["1.pkl", "new"]


def test_with_a_state_it_resumes_exactly(tmp_path):
    def train(run, stop):
        np.random.seed(0)
        w = np.zeros(2)
        with Logger(run, "job", config(), {"w": w}, every=10, total=30) as logger:
            for i in range(logger.resume(), stop):
                w += np.random.rand(2)
                logger.log_dict({"w": w[0]}, i)
                logger.step(i + 1)
        return w.tobytes(), series(run, "train/w"), logger.resumed and logger.resumed.step

    train(tmp_path / "a", 17)
    assert train(tmp_path / "a", 30) == (*train(tmp_path / "b", 30)[:2], 10)


def test_a_script_that_resumes_by_itself_keeps_its_history(tmp_path):
    for span in (range(15), range(10, 20)):
        with Logger(tmp_path, "job", config()) as logger:
            for step in span:
                logger.log_dict({"loss": span.start}, step)
    assert series(tmp_path, "train/loss") == [(step, step // 10 * 10) for step in range(20)]


def test_misuse_is_explained(tmp_path):
    with pytest.raises(ValueError, match="every needs a state"):
        Logger(tmp_path, "job", {}, every=10)
    with Logger(tmp_path, "job", {}) as logger, pytest.raises(savegame.SavegameError, match="state="):
        logger.resume()
    with pytest.raises(savegame.SavegameError, match=r"resume\(\)"):
        Logger(tmp_path, "job", {}, {"w": np.zeros(1)}).step(1)


def test_wandb(tmp_path):
    code = """
        import sys
        import numpy as np
        from savegame.integrations.lerobot import Logger
        from tests.logs.test_lerobot import Thing, config

        for run, off in (("run", False), ("quiet", True)):
            cfg = config(wandb={"enable": True, "disable_artifact": off}, copy="${seed}")
            logger = Logger(run, "env:pusht/job", cfg)
            logger.log_dict({"loss": 0.5}, 1)
            logger.log_video(np.zeros((3, 3, 32, 32), np.uint8), 1, "eval")
            logger.save_model(Thing("policy"), 1)
            logger.finish(Thing("policy"), Thing("buffer"))
    """
    run_code(code, cwd=tmp_path, **offline(tmp_path / "home"))
    (session,), (quiet,) = recorded(tmp_path / "run"), recorded(tmp_path / "quiet")
    run = session.run
    assert (run.project, run.entity, run.display_name) == ("robots", "lab", "env:pusht/job")
    assert (run.job_type, run.notes, list(run.tags)) == ("train_eval", "a note", ["env:pusht", "seed:7"])
    assert (session.config["copy"], session.series("train/loss")) == (7, [(1, 0.5)])
    assert session.series("eval/video._type") == [(1, "video-file")]
    uploads = [(one.type, set(one.aliases), [e.path for e in one.manifest.contents]) for one in session.of("artifact")]
    assert uploads == [
        ("model", {"latest", "id-1"}, ["1.pt"]),
        ("model", {"latest", "final"}, ["final.pt"]),
        ("buffer", {"latest", "final"}, ["final.pkl"]),
    ]
    assert not (session.folder / "files/code").exists()
    assert steps(tmp_path / "run", "train/loss") == [1]
    assert (quiet.of("artifact"), len(files(tmp_path / "quiet"))) == ([], 4)


def test_the_command_says_that_it_needs_lerobot():
    result = run_python("-m", "savegame.integrations.lerobot", "--policy.type=act", returncode=1)
    assert result.stderr.startswith("error: lerobot is not installed")
