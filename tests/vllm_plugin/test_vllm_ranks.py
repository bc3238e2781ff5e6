"""The plugin on two gloo ranks, in each of vLLM's ways to share a layer."""

import pytest
import torch
from blocks import DEVICE, Block, Shared, joined
from processes import Setup, run_ranks
from stored import KINDS
from vllm.config import ParallelConfig
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="vLLM needs a GPU for each rank")
SETUP = Setup("auto", kernels="torch")


def blocks_of(parallel, **options):
    whole = {
        "shared_experts": Shared(),
        "routed_scaling_factor": 2.5,
        "routed_scale_mode": RoutedScaleMode.OUTPUT,
    }
    cases = [(kind, {}) for kind in KINDS]
    cases += [(kind, {"has_bias": True, **whole}) for kind in ("bf16", "fp8-block")]
    for kind, factory in cases:
        options["parallel_config"] = parallel
        yield Block(kind, factory=factory, options=options).load()


def _same_tokens(setup, rank, size, is_expert_parallel):
    parallel = ParallelConfig(tensor_parallel_size=size, enable_expert_parallel=is_expert_parallel)
    with joined("unused", rank, size, parallel_config=parallel):
        for block in blocks_of(parallel):
            layer = block.method.packed
            share = ((5, 4)[rank], block.I) if is_expert_parallel else (block.E, block.I // size)
            assert (layer.experts.count, layer.experts.intermediate) == share
            if KINDS[block.kind].input_scale:  # the last rank holds the largest
                assert layer.token_scale == pytest.approx(float(block.input_scales[0].max()))
            block.check(parts=1 if is_expert_parallel else size)

        parallel.expert_placement_strategy = "round_robin"
        block = Block("modelopt-nvfp4", options={"parallel_config": parallel}).load()
        held = range(rank, block.E, size) if is_expert_parallel else range(block.E)
        assert block.method.packed.held == tuple(held)
        block.check()


@pytest.mark.parametrize("is_expert_parallel", [True, False], ids=["experts", "tensors"])
def test_ranks_with_the_same_tokens(is_expert_parallel):
    run_ranks(2, SETUP, _same_tokens, is_expert_parallel)


def _own_tokens(setup, rank, size):
    def config(is_expert_parallel):
        return ParallelConfig(
            data_parallel_size=size,
            data_parallel_rank=rank,
            enable_expert_parallel=is_expert_parallel,
            _data_parallel_master_port_list=[0] * 8,  # the ranks have met already
        )

    counts = torch.tensor([21, 6], dtype=torch.int32)
    with joined("unused", parallel_config=config(True)):
        for is_expert_parallel in (True, False):
            for block in blocks_of(config(is_expert_parallel)):
                batch = block.batch(int(counts[rank]), seed=rank)
                y = block(*batch, num_tokens_across_dp=counts)
                block.verify(y, *batch, parts=1 if is_expert_parallel else size)


def test_data_parallel_ranks():
    run_ranks(2, SETUP, _own_tokens)
