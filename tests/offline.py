"""Lets Triton compile for a GPU that is not there. Needs a process without TRITON_INTERPRET."""

import triton
from triton.backends.compiler import GPUTarget


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device):
        return 0


def target(architecture):
    """After this, `compile_only()` compiles calls on CPU tensors for sm_<architecture>."""
    triton.runtime.driver.set_active(AbsentGpu(architecture))
