"""A real S3 server, SeaweedFS, on loopback."""

import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack

import obstore.store
import pytest

from tests.mirror.proxy import Proxy
from tests.support import ROOT

KEY, SECRET = "savegame-test-key", "savegame-test-secret"
SERVICES = ("master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.program = shutil.which("weed", path=f"{ROOT}/.tools/seaweedfs/bin{os.pathsep}{os.environ['PATH']}")
        assert self.program, "SeaweedFS is missing; `make test WITH=s3` installs it"
        names = (*SERVICES, "s3.port", "s3.port.grpc")
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{self.ports['s3.port']}",  # obstore ignores the line above
        }

    def start(self):
        words = [self.program, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        words += [f"-dir={self.folder}", "-s3.port.iceberg=0", *(f"-{k}={v}" for k, v in self.ports.items())]
        with (self.folder / "log.txt").open("ab") as log:
            keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
            self.process = subprocess.Popen(words, stdout=log, stderr=log, cwd=self.folder, env=keys)
        deadline = time.monotonic() + 180
        while True:
            try:
                return self.store("s3://runs").put("ready", b"x" * 5000)  # the first upload makes the bucket
            except Exception:
                assert self.process.poll() is None and time.monotonic() < deadline, (
                    self.folder / "log.txt"
                ).read_text()
                time.sleep(0.2)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def store(self, url):
        options = {"endpoint": self.environment["AWS_ENDPOINT_URL"], "access_key_id": KEY, "secret_access_key": SECRET}
        return obstore.store.from_url(url, client_options={"allow_http": True}, **options)

    def objects(self, url, folder="objects"):
        return {one["path"]: one["size"] for one in self.store(url).list(folder).collect()}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def url(server, monkeypatch):
    """A new prefix. The endpoint and keys are always set: without them a client asks the cloud's metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://runs/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(url, server, monkeypatch):
    """Stands between the clients and the server."""
    with Proxy(server.ports["s3.port"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def quick(monkeypatch):
    """Shortens the waits for a store that fails."""
    from savegame.listeners.mirror import download
    from savegame.store.bucket import client

    monkeypatch.setattr(client, "_RETRY_SECONDS", 0.3)
    monkeypatch.setattr(download, "_GLANCE_SECONDS", 0.5)


@pytest.fixture
def dead():
    """A port of ours that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"
