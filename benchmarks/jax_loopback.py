"""Runs a script as several processes of `jax.distributed` on this machine. They talk over loopback alone."""

from __future__ import annotations

import functools
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

_PLACE = "JAX_LOOPBACK"  # holds the port, the number of processes, this one's number, and its number of devices


class Ended(NamedTuple):
    code: int
    output: str


def join() -> None:
    """In the script: join the other processes, before anything else uses JAX."""
    import jax
    from jax._src.lib import _jax

    port, count, number, devices = map(int, os.environ[_PLACE].split())
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if count > 1:
        # gloo would listen on the address of the machine's name, and JAX has no option for that.
        _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, count, number, cluster_detection_method="deactivate", coordinator_bind_address=address
        )


def launch(
    command: Sequence[Any], count: int, environment: Mapping[str, str], *, devices: int = 1, seconds: float = 300
) -> list[Ended]:
    """Run the command `count` times at once. As a scheduler does, kill all if a signal has killed one."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    direct = {name: value for name, value in environment.items() if "_proxy" not in name.lower()}
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(count)]
        processes = []
        for number, log in enumerate(logs):
            place = {_PLACE: f"{port} {count} {number} {devices}"}
            processes.append(subprocess.Popen(list(map(str, command)), env=direct | place, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
        deadline = time.monotonic() + seconds
        while None in (codes := [process.poll() for process in processes]):
            if time.monotonic() > deadline or any(code and code < 0 for code in codes):
                for process in processes:
                    process.kill()
            time.sleep(0.01)
        for log in logs:
            log.seek(0)
        return [Ended(process.returncode, log.read()) for process, log in zip(processes, logs, strict=True)]
