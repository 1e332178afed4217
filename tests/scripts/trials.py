"""Run a case straight and with its stops, and judge what savegame did."""

import enum
import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tests.scripts import writing
from tests.scripts.cases import NESTED, PLAIN_HOLDER, STEPS, Case


class Outcome(enum.Enum):
    EXACT = "exact"
    INEXACT = "named inexact"  # it differs, and the resume said so
    FALSE_GAP = "FALSE-GAP"  # it is equal, though the resume was called inexact
    WRONG = "WRONG"  # it differs, and the resume was called exact
    REFUSED = "REFUSED"  # an error, a crash, or a start from another step
    BROKEN = "BROKEN SCRIPT"  # the test's own fault: the straight run fails, or does not repeat


FAILURES = (Outcome.WRONG, Outcome.REFUSED, Outcome.BROKEN)


@dataclass(frozen=True)
class Process:
    code: int
    stdout: str
    stderr: str

    @property
    def result(self):
        """The digest of each part at each pass. Those of the last pass cover the state too."""
        return self.stdout.partition("result ")[2].split()

    @property
    def steps(self):
        return list(map(int, re.findall(r"^pass (\d+)", self.stdout, re.MULTILINE)))

    @property
    def first_step(self):
        return next(iter(self.steps), STEPS)

    @property
    def is_called_inexact(self):
        return bool(re.search(r"^savegame: resuming .*inexactly", self.stderr, re.MULTILINE))

    @property
    def gaps(self):
        """The rows under `inexact` in the resume report."""
        match = re.search(r"^  inexact +(.*(?:\n {4,}.*)*)", self.stderr, re.MULTILINE)
        return [row.strip() for row in match[1].splitlines()] if match else []

    @property
    def error(self):
        if self.stdout.endswith("timed out\n"):
            return "timed out"
        last = self.stderr.rpartition("Traceback (most recent call last):\n")[2]
        match = re.search(r"^[\w.]*(Error|Exception|StopIteration|Empty)\b.*(\n  .*)?", last, re.MULTILINE)
        return " ".join(match[0].split()) if match else f"exit code {self.code}"


@dataclass(frozen=True)
class Verdict:
    case: Case
    outcome: Outcome
    detail: str
    processes: list[Process]  # the straight one first


class Server:
    """A process of server.py."""

    def __init__(self):
        # With a fixed hash seed, a script that uses the order of a set of strings repeats on every server.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        if paths := environment.get("PYTHONPATH"):  # the forks change their directory
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        command = [sys.executable, str(Path(__file__).with_name("server.py"))]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)

    def run(self, folder, command, signal=None, step=None, saved=None, lingers=False):
        job = {"folder": folder, "command": command, "signal": signal, "step": step, "saved": saved, "lingers": lingers}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError("The server has ended. Its error is on stderr.")
        return Process(**json.loads(answer))

    def close(self):
        self._process.communicate()


def on_servers(function, values, jobs):
    """Yield `function(server, value)` for each value, in order."""
    servers, idle = [Server() for _ in range(jobs)], queue.SimpleQueue()
    for server in servers:
        idle.put(server)

    def call(value):
        server = idle.get()
        try:
            return function(server, value)
        finally:
            idle.put(server)

    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(call, values)
    finally:
        pool.shutdown(cancel_futures=True)
        for server in servers:
            server.close()


def put_files(folder, files):
    for name, text in {**files, "toolkit.py": writing.TOOLKIT}.items():
        Path(folder, name).write_text(text)


def run_straight(server, case):
    with tempfile.TemporaryDirectory(prefix="savegame-script-") as folder:
        put_files(folder, writing.write(case, uses_savegame=False))
        return server.run(folder, ["python", "train.py"])


def command_of(case, files):
    if case.interface != "run":
        return ["python", "train.py"]
    loops = (f"--loop=train.py:{line}" for line in writing.loop_lines(files["train.py"]))
    return ["savegame", "run", "run", "--every", str(case.every), *loops, "--", "python", "train.py"]


def run_stopped(server, case):
    """Start the script once for each stop, and once more. Return the processes, and what went wrong if anything did."""
    files, processes, start = writing.write(case, uses_savegame=True), [], 0
    with tempfile.TemporaryDirectory(prefix="savegame-script-") as folder:
        put_files(folder, files)
        for stop in (*case.stops, None):
            stopping = (stop.signal, stop.step, case.saved_step(stop), case.shape in NESTED) if stop else ()
            process = server.run(folder, command_of(case, files), *stopping)
            processes.append(process)
            if process.code != exit_code_after(stop) or process.stdout.endswith("timed out\n"):
                return processes, process.error
            if process.first_step != start:
                return processes, f"began at step {process.first_step}, and not at {start}"
            if stop:  # within an epoch, a save that would have a gap waits for a later step
                served = process.steps[-1] if case.shape in NESTED else stop.step
                start = served + 1 if stop.signal == "SIGTERM" else case.saved_step(stop)
    return processes, None


def exit_code_after(stop):
    if stop is None:
        return 0
    return -signal.SIGKILL if stop.signal == "SIGKILL" else 128 + signal.SIGTERM


def first_difference(case, straight, resumed):
    for index, (expected, found) in enumerate(zip(straight, resumed, strict=False)):
        if expected != found:
            step, number = divmod(index, len(case.parts))
            return f"{case.parts[number].idiom} differs from step {step}"
    return f"the trace has {len(resumed)} entries, and not {len(straight)}"


def judge(server, case, always_repeat=False):
    """Return the verdict on a case. A difference counts only if a second straight run repeats the first."""
    straight = run_straight(server, case)
    if straight.code or not straight.result:
        return Verdict(case, Outcome.BROKEN, straight.error, [straight])
    stopped, problem = run_stopped(server, case)
    processes, is_equal = [straight, *stopped], stopped[-1].result == straight.result
    if (always_repeat or not is_equal) and run_straight(server, case).result != straight.result:
        return Verdict(case, Outcome.BROKEN, "two straight runs differ", processes)
    if problem:
        return Verdict(case, Outcome.REFUSED, problem, processes)
    if any(process.is_called_inexact for process in stopped):
        gaps = dict.fromkeys(gap for process in stopped for gap in process.gaps)
        return Verdict(case, Outcome.FALSE_GAP if is_equal else Outcome.INEXACT, "\n".join(gaps), processes)
    if is_equal:
        return Verdict(case, Outcome.EXACT, "", processes)
    return Verdict(case, Outcome.WRONG, first_difference(case, straight.result, stopped[-1].result), processes)


def simpler_cases(case):
    """Yield the case with a flat loop, with one part alone, with one part dropped, and with one holder made plain."""
    parts = case.parts
    if case.shape != "flat":
        yield replace(case, shape="flat")
    if len(parts) > 1:
        yield from (replace(case, parts=(part,)) for part in parts)
    if len(parts) > 2:
        yield from (replace(case, parts=parts[:index] + parts[index + 1 :]) for index in range(len(parts)))
    for index, part in enumerate(parts):
        plainer = [replace(part, holder=PLAIN_HOLDER, container="bare")] if part.holder != PLAIN_HOLDER else []
        if part.container != "bare":
            plainer.append(replace(part, container="bare"))
        yield from (replace(case, parts=(*parts[:index], one, *parts[index + 1 :])) for one in plainer)


def shrink(server, verdict):
    """Return the verdict on the simplest case that has the same outcome."""
    for case in simpler_cases(verdict.case):
        simpler = judge(server, case)
        if simpler.outcome is verdict.outcome:
            return shrink(server, simpler)
    return verdict
