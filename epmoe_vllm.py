"""The entry point that vLLM calls in each of its processes, whether or not epmoe is wanted.

It lies outside the package, because importing any part of that defines all the kernels.
"""

import os


def register() -> None:
    choice = os.environ.get("EPMOE_VLLM") or "0"
    if choice not in ("0", "1"):
        raise ValueError(f"EPMOE_VLLM is {choice!r}; set it to 1 to use epmoe in vLLM, or to 0")
    if choice == "1":
        from epmoe.integrations import vllm

        vllm.register()
