"""Runs many scenarios in one launch of torchrun, since starting the ranks costs more than all of them do.

Run as a script it is a rank: `launch.py ROOT MODULE...` calls each module's scenarios, and writes how they went.
"""

import fcntl
import importlib
import json
import logging
import os
import socket
import sys
import traceback
from pathlib import Path

from tests.support import ROOT, run_python

TWO_RANKS = ("replicated", "agreeing", "sharding", "stores")
EXAMPLE, EXAMPLE_OPTIONS = ROOT / "examples/ppo_ddp.py", ["--updates", "12", "--every", "2"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_arguments(ranks):
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1",
            "--master-port", str(free_port())]  # fmt: skip


def torchrun(ranks, *arguments, **options):
    return run_python(*torchrun_arguments(ranks), *arguments, GLOO_SOCKET_IFNAME="lo", timeout=500, **options)


def scenarios_of(module):
    """Read from the text, so that collecting tests does not import torch."""
    lines = (Path(__file__).parent / f"{module}.py").read_text().splitlines()
    return [line[4:].partition("(")[0] for line in lines if line.startswith("def ") and not line.startswith("def _")]


def launch_once(root, ranks, *modules):
    """The first test that needs a launch runs it, also among pytest-xdist's workers."""
    root.mkdir(exist_ok=True)
    with open(root / f"{ranks}.log", "a+") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not log.seek(0, os.SEEK_END):
            print("launched", file=log, flush=True)
            result = torchrun(ranks, __file__, root, *modules, returncode=None)
            log.write(result.stdout + result.stderr)


def assert_passed(root, ranks, scenario, reporting=None):
    for rank in range(ranks) if reporting is None else reporting:
        path = root / f"{scenario}.{rank}.json"
        assert path.exists(), f"rank {rank} did not finish it:\n{(root / f'{ranks}.log').read_text()[-6000:]}"
        assert (failure := json.loads(path.read_text())) is None, f"on rank {rank}:\n{failure}"


def main(root, *modules):
    from datetime import timedelta

    import torch.distributed as dist

    logging.basicConfig(level=logging.WARNING)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank, only = dist.get_rank(), os.environ.get("SCENARIOS", "")
    for module in modules:
        for name in (name for name in scenarios_of(module) if not only or name in only.split()):
            dist.barrier()
            try:
                getattr(importlib.import_module(f"tests.ranks.{module}"), name)(Path(root, name), rank)
                failure = None
            except BaseException:
                failure = traceback.format_exc()
                print(f"rank {rank} failed {name}:\n{failure}", file=sys.stderr)
            Path(root, f"{name}.{rank}.json").write_text(json.dumps(failure))


if __name__ == "__main__":
    main(*sys.argv[1:])
