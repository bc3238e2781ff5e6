"""vLLM with the plugin switched on, on loopback, and on the GPU where there is one."""

import os

import pytest

os.environ.update(
    EPMOE_VLLM="1",
    TORCHDYNAMO_DISABLE="1",  # vLLM would compile its router
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    import blocks  # vLLM reads the variables above as it is imported

    with blocks.joined(f"file://{tmp_path_factory.mktemp('ranks')}/store"):
        yield


@pytest.fixture(autouse=True)
def _torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
