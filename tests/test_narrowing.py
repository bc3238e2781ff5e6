"""`nvfp4_a8` rounds each weight to E4M3 as it multiplies. That is right at every block scale."""

import math
from functools import cache

import pytest
import torch
from cases import Batch, Case
from hypothesis import given
from hypothesis import strategies as st

import epmoe
from epmoe.formats import NVFP4, Matrix
from epmoe.kernels.cpu.packing import Lanes
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.narrowing import Narrowed

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
E4M3 = [math.ldexp(byte % 8 + 8 * (byte > 7), max(byte // 8, 1) - 10) for byte in range(127)]
ONE, UNIT_SCALE, LARGEST_SCALE = E2M1.index(1), E4M3.index(1), E4M3.index(448)
EVERY_SCALE = torch.arange(128) % 127

beside = pytest.mark.parametrize("mixed", [False, True], ids=["alone", "beside 448"])


@cache
def multiplied(code, scale, largest):
    """What a code stands for at a scale, in a row whose largest scale is `largest`."""
    gain = 1 / 8
    while 0 < 2 * gain * E4M3[largest] <= 448 / 8:
        gain *= 2
    wanted = abs(E2M1[code]) * E4M3[scale] * gain
    nearest = min(range(127), key=lambda byte: (abs(E4M3[byte] - wanted), byte % 2))
    return math.copysign(E4M3[nearest] / gain, E2M1[code])


def expected(codes, scales):
    each = scales.repeat_interleave(16, -1)
    parts = torch.broadcast_tensors(codes, each, scales.amax(-1, keepdim=True))
    values = map(multiplied, *(part.flatten().tolist() for part in parts))
    return torch.tensor(list(values)).view(codes.shape)


def weight(codes, scales=None, global_scale=1.0):
    if scales is None:
        scales = torch.full_like(codes[..., ::16], UNIT_SCALE)
    data = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
    return epmoe.Weight(data, scales.byte(), torch.tensor(global_scale))


def read_out(backend, experts, columns, ids=None):
    """The outputs for tokens that are 1 in one column each."""
    layer = epmoe.MoE(experts.to(backend.device), experts.count, 1, main_loop=backend.main_loop)
    x = torch.eye(experts.hidden, dtype=torch.bfloat16)[columns]
    ids = torch.zeros_like(columns) if ids is None else ids
    return Batch(x, ids[:, None], torch.ones(len(x), 1)).through(layer).float().cpu()


def passing_on(codes, scales):
    """Experts whose FC1 hands a one-hot token to this down projection."""
    count, hidden, width = codes.shape
    up = weight(ONE * torch.eye(width, hidden).long().expand(count, -1, -1))
    down = weight(codes, scales)
    return epmoe.Experts.from_quantized(None, up, down, "nvfp4_a8", activation="relu2_no_mul")


def every_code_in_every_row(mixed, blocks):
    codes = (torch.arange(128)[:, None] + torch.arange(16 * blocks)) % 16
    scales = EVERY_SCALE[:, None].repeat(1, blocks)
    if mixed:
        scales[torch.arange(128), torch.arange(128) % blocks] = LARGEST_SCALE
    return codes[None], scales[None]


def skip_the_interpreter(backend):
    if backend.main_loop and backend.device.type == "cpu":
        pytest.skip("too many tokens for the interpreter")


@beside
def test_every_code_at_every_scale_in_fc2(backend, mixed):
    codes, scales = every_code_in_every_row(mixed, 2 if backend.device.type == "cpu" else 8)
    got = read_out(backend, passing_on(codes, scales), torch.arange(codes.shape[2]))
    assert torch.equal(got.T, expected(codes, scales)[0])


@beside
def test_every_code_at_every_scale_in_fc1(backend, mixed):
    """Only one row has a code in each column, so quantizing FC1's output loses nothing."""
    skip_the_interpreter(backend)
    own = torch.eye(128).long()
    codes = torch.kron(own, torch.arange(16)[None])[None]
    scales = torch.where((own == 0) & mixed, LARGEST_SCALE, EVERY_SCALE[:, None])[None]
    gate, down = weight(0 * codes), weight(torch.full_like(codes.mT, ONE), None, 1 / 32)
    biases = (torch.full((1, 128), 32.0), None, None)  # silu(32) is 32
    experts = epmoe.Experts.from_quantized(
        gate, weight(codes, scales), down, "nvfp4_a8", biases=biases
    )
    got = read_out(backend, experts, torch.arange(2048))
    assert torch.equal(got, expected(codes, scales)[0].sum(0)[:, None].expand_as(got))


def test_every_scale_as_that_of_a_whole_matrix(backend):
    skip_the_interpreter(backend)
    ids = torch.arange(127)
    codes = ((torch.arange(16)[:, None] + torch.arange(16)) % 16).expand(127, -1, -1)
    scales = ids[:, None, None].expand(-1, 16, 1)
    got = read_out(backend, passing_on(codes, scales), ids % 16, ids)
    assert torch.equal(got, expected(codes, scales)[ids, :, ids % 16])


@beside
def test_dequantize_gives_the_stored_values_or_those_multiplied(where, mixed):
    codes, scales = every_code_in_every_row(mixed, 5)
    experts = passing_on(codes, scales).to(where)
    stored = torch.tensor(E2M1)[codes] * torch.tensor(E4M3)[scales].repeat_interleave(16, -1)
    rounded = experts.dequantize(as_multiplied=True)[2].cpu()
    assert torch.equal(experts.dequantize()[2].cpu(), stored)
    assert torch.equal(rounded, expected(codes, scales))
    subnormal = torch.tensor(E4M3)[scales].amax(-1, keepdim=True) / 28672
    assert ((rounded - stored).abs() <= torch.maximum(stored.abs() / 16, subnormal)).all()


def test_the_stored_values_are_those_of_the_other_nvfp4_families(where):
    ours, theirs = (Case(kind).experts(where) for kind in ("nvfp4_a8", "nvfp4_a16"))
    assert all(map(torch.equal, ours.dequantize(), theirs.dequantize(as_multiplied=True)))


@pytest.mark.parametrize("packing", [Narrowed(), Lanes(NVFP4, True)], ids=["gpu", "cpu"])
@given(parts=st.integers(1, 2), sides=st.tuples(st.integers(1, 9), st.integers(1, 20)))
def test_unpacking_gives_what_was_packed(packing, parts, sides):
    generator, (width, depth) = torch.Generator().manual_seed(0), (16 * side for side in sides)

    def draw(top, columns):
        return torch.randint(top, (width, columns), generator=generator, dtype=torch.uint8)

    factors = (1.0 + draw(9, 1) for _ in range(parts))
    matrices = [Matrix(NVFP4, draw(16, depth), draw(127, depth // 16), f) for f in factors]
    empty = Matrices.allocate(packing, (2, parts, width, depth), torch.device("cpu"))
    for got, want in zip(empty.with_expert(1, matrices).unpack(1), matrices, strict=True):
        assert torch.equal(got.products(), want.products()) and torch.equal(got.factor, want.factor)
        if isinstance(packing, Narrowed):  # the CPU's layout holds a zero scale as zero codes
            assert torch.equal(got.codes, want.codes) and torch.equal(got.scales, want.scales)


@pytest.mark.parametrize(("H", "I"), [(16, 16), (48, 80), (80, 48)])
def test_woven_rows_keep_clear_of_their_neighbours(backend, H, I):
    """A woven row is longer than its values, and its padding is multiplied too."""
    case = Case("nvfp4_a8", H, I, E=2)
    layer, batch = case.layer(backend, poison=True), case.batch(5)
    batch.x[2, 0] = math.nan
    y, finite = batch.through(layer).cpu(), torch.arange(5) != 2
    assert y[2].isnan().all()
    case.verify(y[finite], batch.rows(finite))
    assert torch.equal(batch.rows(slice(1)).through(layer).cpu(), y[:1])
