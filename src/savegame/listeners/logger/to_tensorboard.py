"""TensorBoard's event files, written with its own record writer and without torch or TensorFlow."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

from savegame.listeners.logger.backend import Backend, need
from savegame.listeners.logger.history import copy_back, values_of
from savegame.loop.events import Alert
from savegame.store.logs import Row

FOLDER = "tensorboard"


def modules() -> tuple[Any, Any]:
    names = ("tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer")
    events, records = (need(name, "tensorboard", "Logger(tensorboard=True)") for name in names)
    return events, records


class TensorBoard(Backend):
    """The back end that writes one event file for each start."""

    name = "TensorBoard"

    def __init__(self, logs: Path, step: int, settings: dict[str, Any]) -> None:
        self._events, self._records = modules()
        self.folder = logs / FOLDER
        self.folder.mkdir(parents=True, exist_ok=True)
        # Files are read in the order of their names, and the next machine's clock may be behind.
        stamps = [path.name.split(".")[3] for path in self.folder.glob("events.out.tfevents.*.savegame")]
        stamp = max([int(time.time()), *(int(older) + 1 for older in stamps if older.isdecimal())])
        self._path = self.folder / f"events.out.tfevents.{stamp}.savegame"
        self._file = self._path.open("x+b")
        self._writer = self._records.RecordWriter(self._file)
        self._step = step
        self._settings, self._settings_due = settings, True
        self._write(self._events.Event(wall_time=time.time(), file_version="brain.Event:2"))
        if not stamps:
            self.rewind(0, [])  # the reader takes the first such mark for the start, and only later ones for restarts

    def _write(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())

    def rewind(self, step: int, staying: list[Row]) -> None:
        event = self._events.Event(wall_time=time.time(), step=step)
        event.session_log.status = self._events.SessionLog.START  # readers forget all from this step on
        self._write(event)
        self._settings_due = True
        for row in staying:
            self.row(row)

    def row(self, row: Row) -> None:
        event = self._events.Event(wall_time=row["time"], step=row["step"])
        self._step = row["step"]
        values = values_of(row)
        if self._settings and self._settings_due:
            values["config"] = f"```\n{json.dumps(self._settings, indent=2)}\n```"
            self._settings_due = False
        for name, value in values.items():
            if isinstance(value, str):
                text = event.summary.value.add(tag=name)
                text.metadata.plugin_data.plugin_name = "text"
                text.tensor.dtype = "DT_STRING"
                text.tensor.string_val.append(value.encode(errors="replace"))
            elif isinstance(value, int | float):
                event.summary.value.add(tag=name, simple_value=float(value))
        self._write(event)

    def alert(self, alert: Alert) -> None:
        self.row({"step": self._step, "time": time.time(), f"alert/{alert.kind}": alert.message})

    def recover(self) -> None:
        if not self._path.exists():
            self._writer.flush()
            copy_back(self._file, self._path)
            self._writer.close()
            self._file = self._path.open("a+b")
            self._writer = self._records.RecordWriter(self._file)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
