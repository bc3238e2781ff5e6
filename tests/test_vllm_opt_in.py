"""What vLLM's call of the entry point does. `make test-vllm` tests the plugin itself."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import epmoe_vllm
from epmoe.integrations import vllm as plugin


@pytest.mark.parametrize("choice", [None, "", "0"])
def test_nothing_is_imported_unless_asked_for(choice):
    code = (
        "import sys, epmoe_vllm; epmoe_vllm.register();"
        "assert not {'epmoe', 'torch', 'triton', 'vllm'} & set(sys.modules)"
    )
    env = {name: value for name, value in os.environ.items() if name != "EPMOE_VLLM"}
    env |= {} if choice is None else {"EPMOE_VLLM": choice}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], env=env, check=True)


def test_the_variable_switches_the_plugin_on(monkeypatch):
    calls = []
    monkeypatch.setattr(plugin, "register", lambda: calls.append("register"))
    monkeypatch.setenv("EPMOE_VLLM", "1")
    epmoe_vllm.register()
    assert calls == ["register"]


def test_another_value_is_refused(monkeypatch):
    monkeypatch.setenv("EPMOE_VLLM", "nvfp4")
    with pytest.raises(ValueError, match="EPMOE_VLLM is 'nvfp4'; set it to 1"):
        epmoe_vllm.register()
