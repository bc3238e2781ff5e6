"""A tape moves the addresses that belong to one call, and no others."""

from unittest.mock import Mock

import pytest
import torch
from cases import Backend, Case, same_bits
from replays import enable_tapes

from epmoe import layer as layers
from epmoe.kernels import launch
from epmoe.kernels.replay import STREAM
from epmoe.kernels.tape import record


def as_a_kernel(function, *arguments):
    launch._watcher.get()(function, arguments)


def test_inputs_and_temporaries_move_and_the_rest_stays():
    weights, first, second = torch.ones(8), Mock(), Mock()
    x, out = torch.ones(4), torch.ones(4)

    def run():
        middle, other = torch.empty(1000), torch.empty(3, dtype=torch.uint8)
        as_a_kernel(first, (x, 7, None, (middle, weights[2:])), 0.5, STREAM)
        as_a_kernel(second, middle[10:], other, out, (weights,))

    tape = record(run, [x, out], x.device)
    new_x, new_out = torch.ones(4), torch.ones(4)
    tape([new_x, new_out], stream=5)
    middle = first.call_args.args[0][3][0]
    nested = (new_x.data_ptr(), 7, None, (middle, weights.data_ptr() + 8))
    first.assert_called_once_with(nested, 0.5, 5)
    rest = (new_out.data_ptr(), (weights.data_ptr(),))
    second.assert_called_once_with(middle + 40, middle + 4096, *rest)


def test_a_view_of_an_input_cannot_be_taped():
    x = torch.ones(4)
    assert record(lambda: as_a_kernel(Mock(), x[1:]), [x], x.device) is None


def test_a_repeated_call_skips_the_checks_but_no_other_call_does(device, monkeypatch):
    enable_tapes(monkeypatch)
    monkeypatch.setattr(layers, "check_call", checks := Mock(wraps=layers.check_call))
    case = Case("nvfp4_a16", H=32, I=16, E=3)
    layer = case.layer(Backend(device, None))
    for seed in range(4):
        x, ids, weights = batch = case.batch(4, seed).to(device)
        case.verify(y := batch.through(layer), batch.to("cpu"))
    assert checks.call_count == 2
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for other in (x.T.contiguous().T, shifted, x.view(2, 2, -1)):
        for _ in range(3):
            assert same_bits(layer(other, topk_ids=ids, topk_weights=weights), y.view_as(other))
    with pytest.raises(TypeError, match="topk_ids"):
        layer(x, topk_ids=ids.view(torch.float32), topk_weights=weights)
    with pytest.raises(ValueError, match="lane"):
        batch.through(layer, lane=-1)
