"""What the model's logger needs to go on with its files, which savegame has put back."""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3.common.logger import CSVOutputFormat


def unwritten(model: Any) -> list[list[Any]]:
    """Return the numbers that an update has recorded. They go into the row of the next rollout."""
    logger = model.logger
    return [
        [name, value, logger.name_to_count.get(name, 0), logger.name_to_excluded.get(name, ("",))]
        for name, value in logger.name_to_value.items()
        if isinstance(value, int | float | np.number)
    ]


def carry_on(model: Any, recorded: list[list[Any]]) -> None:
    """Give the logger back what was `unwritten`, and the columns that its CSV files have."""
    logger = model.logger
    for name, value, count, excluded in recorded:
        logger.name_to_value[name], logger.name_to_count[name], logger.name_to_excluded[name] = value, count, excluded
    for output in logger.output_formats:
        if isinstance(output, CSVOutputFormat) and not output.file.closed:
            output.file.seek(0)
            header = output.file.readline().rstrip("\n")
            output.file.seek(0, 2)
            output.keys = header.split(output.separator) if header else []
