"""The fabric of a group of one rank, which sends nothing."""

import torch

from epmoe.comm.fabric import Agreement, PrivateInputs
from epmoe.comm.transport import LocalTransport


class SoloFabric(PrivateInputs):
    def __init__(self, max_tokens: int, device: torch.device) -> None:
        super().__init__(max_tokens, device)
        self._device, self._failure = device, 0

    def connect(self, layer: Agreement) -> LocalTransport:
        return LocalTransport(layer.shape, layer.token_scale, layer.placement.table(self._device))

    def failure(self, synchronize: bool) -> int:
        return self._failure

    def abort(self, failure: int) -> None:
        self._failure = failure
