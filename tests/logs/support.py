"""Reads back what the Logger and its back ends wrote."""

import json
import struct
from dataclasses import dataclass


def lines(path):
    """Every line must be whole."""
    text = path.read_text()
    assert text.endswith("\n") or not text
    return [json.loads(line) for line in text.splitlines()]


def series(run, name, file="metrics.jsonl"):
    return [(row["step"], row[name]) for row in lines(run / "logs" / file) if name in row]


def steps(run, name, file="metrics.jsonl"):
    return [step for step, _ in series(run, name, file)]


def events(run, kind):
    return [row for row in lines(run / "logs/events.jsonl") if row["event"] == kind]


def offline(home):
    """The environment under which W&B talks to no one and writes nothing outside `home`."""
    folders = {f"WANDB_{name}DIR": home / name for name in ("CACHE_", "CONFIG_", "DATA_", "ARTIFACT_")}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    return {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_DIR": str(home),
        **{name: str(folder) for name, folder in folders.items()},
    }


@dataclass
class Recorded:
    """What one process's W&B client would have sent."""

    folder: object
    records: list

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.WhichOneof("record_type") == kind]

    @property
    def run(self):
        return self.of("run")[-1]

    @property
    def config(self):
        updates = [item for run in self.of("run") for item in run.config.update]
        return _values([*updates, *(item for config in self.of("config") for item in config.update)])

    @property
    def history(self):
        return [_values(row.item) for row in self.of("history")]

    def series(self, name):
        return [(row["step"], row[name]) for row in self.history if name in row]

    def artifacts(self, kind):
        return [one for one in self.of("artifact") if one.type == kind]


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def recorded(folder):
    """Each offline run under `folder`, oldest first. A .wandb file is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, at, pieces, records = path.read_bytes(), 7, b"", []
        while at + 7 <= len(data):
            if (room := -at % 32768) and room < 7:
                at += room
                continue
            size, place = struct.unpack_from("<HB", data, at + 4)
            pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
            if place in (1, 4) and at <= len(data):  # a whole record, or the last piece of one
                records.append(Record.FromString(pieces))
                pieces = b""
        found.append(Recorded(path.parent, records))
    return found
