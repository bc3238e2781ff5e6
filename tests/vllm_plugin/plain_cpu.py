"""A platform for vLLM's CUDA wheel on a machine without a GPU. The dist-info folder names it."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


def detect():
    return None if torch.cuda.is_available() else "plain_cpu.PlainCpu"


class PlainCpu(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "unused"

    @classmethod
    def get_device_communicator_cls(cls):
        return "gloo_communicator.GlooCommunicator"
