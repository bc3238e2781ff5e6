"""vLLM's communicator for CPUs, with the two collectives that its data parallelism lacks there."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class GlooCommunicator(CpuCommunicator):
    def all_gatherv(self, input_, dim=0, sizes=None):
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim) for tensor in input_]
        parts = [None] * self.world_size
        dist.all_gather_object(parts, input_, self.cpu_group)
        return torch.cat(parts, dim)

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        return self.all_reduce(input_.clone()).split(sizes, dim)[self.rank_in_group]
