import os
import socket
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("GLOG_v", "3")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def from_environment(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


@pytest.fixture(scope="session")
def samples():
    """A folder of sample files that are not ours to ship."""
    return Path(from_environment("MINDLLM_SAMPLES"))


@pytest.fixture(scope="session")
def torch_python():
    """An interpreter that has torch and transformers."""
    return from_environment("MINDLLM_TORCH_PYTHON")


@pytest.fixture(scope="session")
def mindformers_python():
    """An interpreter that has MindFormers."""
    return from_environment("MINDLLM_MINDFORMERS_PYTHON")


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
