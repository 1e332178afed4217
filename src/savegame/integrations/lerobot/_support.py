"""What the adapter needs of LeRobot, checked before anything that relies on it is imported."""

from __future__ import annotations

import importlib
import importlib.util
import inspect

from savegame import SavegameError
from savegame.integrations import require

# The variables of `train` that are read.
VARIABLES = (
    *("cfg", "step", "accelerator", "policy", "optimizer", "lr_scheduler", "ema", "preprocessor", "postprocessor"),
    *("image_augmentation", "dataloader", "eval_dataloader", "trackio_logger"),
)
# The functions that it calls, and that are replaced.
_CALLS = ("cycle", "range", "should_save_checkpoint", "submit_to_hf")
_SCRIPT = "scripts.lerobot_train"
_NAMES = (
    "datasets.LeRobotDatasetMetadata",
    *(f"{_SCRIPT}.{name}" for name in ("main", "train", "TrainPipelineConfig.validate")),
    *(f"common.train_utils.{name}" for name in ("get_step_checkpoint_dir", "push_checkpoint_to_hub")),
    *(f"utils.constants.{name}" for name in ("CHECKPOINTS_DIR", "LAST_CHECKPOINT_LINK", "PRETRAINED_MODEL_EMA_DIR")),
)


def check_lerobot() -> None:
    for package in ("lerobot", "accelerate"):
        if importlib.util.find_spec(package) is None:
            raise SavegameError(
                f"{package} is not installed. With Python 3.12 or later: pip install 'lerobot[training]'"
            )
    lerobot = importlib.import_module("lerobot")
    try:
        importlib.import_module(f"lerobot.{_SCRIPT}")
    except ModuleNotFoundError as error:
        if not f"lerobot.{_SCRIPT}".startswith(str(error.name)):
            raise
    require(lerobot, _SCRIPT, framework="lerobot")
    require(lerobot, *_NAMES, framework="lerobot")
    code = inspect.unwrap(lerobot.scripts.lerobot_train.train).__code__
    names = dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_names))
    require(type("train", (), names), *VARIABLES, *_CALLS, framework="lerobot")


def unknown_loop() -> SavegameError:
    return SavegameError(
        "savegame does not know this version of lerobot: `train` does not call `cycle(dataloader)` and then loop over "
        "`range(step, cfg.steps)`, so nothing would be saved. Install a version that the adapter's page lists as "
        "tested, or upgrade the adapter."
    )
