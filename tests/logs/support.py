"""Reads back what the Logger and its back ends wrote."""

import html
import json
import os
import re
import shutil
import struct
import subprocess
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


def read_report(path):
    """The page's own HTML, and its figures by title."""
    body, _, rest = path.read_text().partition('<script type="application/json" id="figures">')
    titles = re.findall(r'<h3>([^<]*)<span[^>]*>[^<]*</span></h3><div class="plot"', body)
    return body, dict(zip(map(html.unescape, titles), json.loads(rest.partition("</script>")[0]), strict=True))


def in_chromium(page, probe, folder):
    """What the script `probe`, added to a copy of the page, leaves as JSON in the body's `data-found`."""
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert chromium, "This test needs chromium on PATH."
    alone = folder / "alone.html"
    alone.write_text(page.read_text() + probe)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --enable-logging=stderr --virtual-time-budget=30000 --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [chromium, *flags.split(), f"--user-data-dir={folder / 'profile'}", alone.as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    console = [line for line in result.stderr.splitlines() if ":CONSOLE" in line]
    assert not console, console
    return json.loads(html.unescape(re.search(r'data-found="([^"]*)"', result.stdout)[1]))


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
