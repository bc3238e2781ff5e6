"""`convert` takes a block's routing over only where nothing but the speed changes."""

import copy

import pytest
import tiny_models
import torch
from tiny_models import EXPERTS, HIDDEN, moe_block, moe_output

from epmoe.integrations.transformers import convert
from epmoe.reference import row_errors

X = torch.randn(16, HIDDEN, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def assert_same(converted, dense):
    assert row_errors(moe_output(converted, X), moe_output(dense, X)).max() < 0.02


def is_fused(model):
    return moe_block(model).experts.moe.router.weight is not None


@pytest.mark.parametrize(
    ("kind", "fused"),
    [("qwen3_moe", True), ("olmoe", True), ("qwen2_moe", False), ("minimax_m2", False)],
)
def test_only_plain_blocks_are_fused(kind, fused):
    """OLMoE does not renormalize. The last two have a shared expert, and sigmoid scores."""
    model = convert(tiny_models.build(kind), "bf16")
    assert is_fused(model) == fused
    if fused:
        moe_block(model).gate.forward = None
    assert_same(model, tiny_models.build(kind))


def _scaled_weights(block):
    class Scaled(type(block.gate)):
        def forward(self, x):
            logits, weights, ids = super().forward(x)
            return logits, 1.01 * weights, ids

    block.gate.__class__ = Scaled


def _scaled_output(block):
    class Scaled(type(block)):
        def forward(self, x):
            return 1.01 * super().forward(x)

    block.__class__ = Scaled


def _patched_router(block):
    usual = block.gate.forward
    block.gate.forward = lambda x: usual(-x)


@pytest.mark.parametrize("change", [_scaled_weights, _scaled_output, _patched_router])
def test_a_block_that_computes_something_else_keeps_its_router(change):
    change(moe_block(model := tiny_models.build("mixtral")))
    assert not is_fused(convert(model, "bf16"))


def _negate_in_place(block):
    block.gate.weight.neg_()


def _replace(block):
    block.gate.weight = torch.nn.Parameter(-block.gate.weight, requires_grad=False)


def _steer(block):
    block.gate.register_forward_hook(lambda _, __, y: (y[0], y[1], EXPERTS - 1 - y[2]))


def _hook_the_experts(block):
    block.experts.register_forward_hook(lambda _, __, y: -y)


@pytest.mark.parametrize("change", [_negate_in_place, _replace, _steer, _hook_the_experts])
def test_later_changes_count_also_in_a_copy(change):
    dense, original = tiny_models.build("mixtral"), convert(tiny_models.build("mixtral"), "bf16")
    model = copy.deepcopy(original)
    assert_same(model, dense)
    for each in (model, dense):
        change(moe_block(each))
    assert_same(model, dense)
    assert_same(original, tiny_models.build("mixtral"))


def test_recording_the_routers_logits_changes_no_bit():
    ids, dense = torch.arange(3, 32)[None], tiny_models.build("mixtral", torch.bfloat16)
    want = dense(ids, output_router_logits=True).router_logits
    model = convert(tiny_models.build("mixtral", torch.bfloat16), "bf16")
    before, output = model(ids).logits, model(ids, output_router_logits=True)
    assert len(output.router_logits) == 2 and torch.equal(output.router_logits[0], want[0])
    assert torch.equal(output.logits, before)


def test_training_only_the_router_is_refused():
    model = convert(tiny_models.build("mixtral"), "bf16")
    moe_block(model).gate.requires_grad_()
    with pytest.raises(RuntimeError, match="no gradients"):
        moe_output(model, X).sum().backward()


def test_a_fused_block_compiles_whole():
    block = moe_block(convert(tiny_models.build("mixtral"), "bf16"))
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    assert torch.equal(compiled(X[None]), block(X[None]))
