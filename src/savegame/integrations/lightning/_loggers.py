"""What Lightning's CSVLogger needs to go on with its file."""

from __future__ import annotations

import csv
import os
from typing import Any

from savegame.integrations.lightning._package import pl


def carry_on(trainer: Any) -> None:
    """Make each `CSVLogger` continue its file.

    It deletes the file of its version at each start, and knows its columns only from what it has logged since.
    """
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, pl.loggers.CSVLogger):
            writer = logger.experiment
            if not os.path.isdir(os.path.dirname(path := writer.metrics_file_path)):  # it is not on this disk
                continue
            with open(path, "a+", newline="") as file:  # savegame puts a log back when it is opened
                file.seek(0)
                writer.metrics_keys = next(csv.reader(file), [])
            if not writer.metrics_keys:
                os.unlink(path)
