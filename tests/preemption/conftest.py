import pytest

from tests.preemption.jobs import Job


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(code, *arguments):
        jobs.append(Job(tmp_path, code, *arguments))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
