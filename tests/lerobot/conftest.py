import os

import pytest

from tests.integrations.forking import Server

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("cache"))
    with Server("tests.lerobot.scripts") as started:
        yield started


def _dataset(server, tmp_path_factory, camera):
    root = tmp_path_factory.mktemp("data") / "toy"
    server.run("record", root, camera)
    return ["--dataset.repo_id=local/toy", f"--dataset.root={root}", "--dataset.video_backend=pyav"]


@pytest.fixture(scope="session")
def states(server, tmp_path_factory):
    """The arguments for a dataset without a camera, which spares the policy its ResNet."""
    return _dataset(server, tmp_path_factory, camera=False)


@pytest.fixture(scope="session")
def images(server, tmp_path_factory):
    return _dataset(server, tmp_path_factory, camera=True)
