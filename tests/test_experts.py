"""Experts hold exactly the values and scales they were given, and the layer uses those."""

import math
from dataclasses import replace

import pytest
import tiny_models
import torch
from cases import Batch, assert_rows_close, columns, probe_batch, probe_layer, probe_weights
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import EXPERTS, HIDDEN, LAYER

from epmoe import Experts, MoE, Weight, reference

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ONE = 0x38  # in E4M3
NAMES = ("gate", "up", "down")
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}

widths = st.integers(1, 13).map(lambda n: 16 * n)
shapes = st.tuples(st.integers(1, 3), widths, widths)  # E, I, H
seeds = st.integers(0, 2**31)


def weight_of(codes, scale_bytes, global_scale):
    data = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return Weight(data, scale_bytes.to(torch.uint8).view(torch.float8_e4m3fn), global_scale)


def values_of(weight):
    codes = torch.stack([weight.data % 16, weight.data // 16], -1).flatten(-2)
    products = E2M1[codes.long()] * weight.scale.float().repeat_interleave(16, -1)
    return products * weight.global_scale[:, None, None]


def random_weights(shape, seed):
    """Any code, any legal scale byte, and a global scale for each matrix."""
    (E, I, H), generator = shape, torch.Generator().manual_seed(seed)
    return [
        weight_of(
            torch.randint(16, (E, rows, length), generator=generator),
            torch.randint(127, (E, rows, length // 16), generator=generator),
            (8 * torch.randn(E, generator=generator)).exp2(),
        )
        for rows, length in ((I, H), (I, H), (H, I))
    ]


def random_matrices(shape, seed, dtype=torch.float32):
    (E, I, H), generator = shape, torch.Generator().manual_seed(seed)

    def draw(*sides):
        sizes = (3 * torch.randn(E, 1, 1, generator=generator)).exp2()
        return (torch.randn(E, *sides, generator=generator) * sizes).to(dtype)

    return [draw(I, H), draw(I, H), draw(H, I)]


def assert_holds(experts, matrices):
    for got, want in zip(experts.dequantize(), matrices, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


def stacked(weights):
    fields = zip(*((w.data, w.scale, w.global_scale) for w in weights), strict=True)
    return Weight(*map(torch.stack, fields))


def with_input_scales(gate, up, down):
    pairs = zip(probe_weights(), (gate, up, down), strict=True)
    return [replace(weight, input_scale=scale) for weight, scale in pairs]


def with_expert_5(weight, **fields):
    changed = {name: getattr(weight, name).clone() for name in fields}
    for name, value in fields.items():
        tensor = changed[name]
        (tensor.view(torch.uint8) if name == "scale" else tensor)[5] = value
    return replace(weight, **changed)


@given(shapes, seeds, st.sampled_from(["nvfp4", "nvfp4_a16", "bf16"]), st.booleans())
def test_quantized_weights_come_back_exactly(device, shape, seed, family, gated):
    weights = random_weights(shape, seed)
    want = list(map(values_of, weights))
    moved = [Weight(w.data.to(device), w.scale.to(device), w.global_scale) for w in weights]
    if not gated:
        moved[0] = want[0] = None
    experts = Experts.from_quantized(*moved, family, activation="silu" if gated else "relu2_no_mul")
    assert (experts.count, experts.intermediate, experts.hidden) == shape
    assert_holds(experts, want)


@given(shapes, seeds)
def test_bf16_weights_come_back_exactly(device, shape, seed):
    matrices = random_matrices(shape, seed, torch.bfloat16)
    experts = Experts.from_dense(*(w.to(device) for w in matrices), "bf16")
    assert_holds(experts, [w.float() for w in matrices])


@given(shapes, seeds, st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_dense_weights_are_rounded_as_by_the_reference(device, shape, seed, dtype):
    def rounded(w):
        scale = reference.formats.scale_for(w.float().abs().amax((1, 2), keepdim=True))
        return reference.fake_quantize(w, scale)

    matrices = [w.nan_to_num() for w in random_matrices(shape, seed, dtype)]
    assert_holds(Experts.from_dense(*(w.to(device) for w in matrices)), map(rounded, matrices))


@pytest.mark.parametrize("family", ["nvfp4", "bf16"])
def test_transposed_parameters_are_copied_as_they_read(family):
    matrices = random_matrices((2, 64, 64), 0, torch.bfloat16)
    parameters = [torch.nn.Parameter(w.mT.contiguous().mT) for w in matrices]
    experts = Experts.from_dense(*parameters, family)
    for parameter in parameters:
        parameter.data.zero_()
    assert_holds(experts, Experts.from_dense(*matrices, family).dequantize())
    assert not any(w.requires_grad for w in experts.dequantize())


def test_a_slice_of_the_experts():
    weights = random_weights((5, 16, 48), 0)
    some = Experts.from_quantized(*weights).dequantize(slice(1, None, 2))
    torch.testing.assert_close(list(some), [values_of(w)[1::2] for w in weights], rtol=0, atol=0)


def test_python_numbers_keep_their_precision_under_a_16_bit_default_dtype():
    weights = [replace(w, global_scale=0.0123) for w in probe_weights()]
    want = Experts.from_quantized(*weights).dequantize()
    torch.set_default_dtype(torch.bfloat16)
    try:
        experts = Experts.from_quantized(*weights)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_holds(experts, want)


def every_product(global_scale):
    """[1, 128, 128]: row r has the scale byte r, except the last, and column c the code c % 16."""
    codes = (torch.arange(128) % 16).expand(1, 128, 128)
    scale_bytes = (torch.arange(128) % 127)[:, None].expand(1, 128, 8)
    return weight_of(codes, scale_bytes, torch.tensor([global_scale]))


def constant(mask, value):
    """[1, 128, 128]: `value` where `mask` is set."""
    return weight_of(2 * mask.long()[None], torch.full((1, 128, 8), ONE), torch.tensor([value]))


@pytest.mark.parametrize("family", ["nvfp4", "bf16"])
def test_every_code_times_every_scale_is_stored_exactly(device, family):
    table = every_product(512.0)
    experts = Experts.from_quantized(table, table, table, family).to(device)
    assert_holds(experts, [values_of(table)] * 3)
    assert experts.dequantize()[2][0, 1, 7] == 6  # the smallest scale, 2^-9


@pytest.mark.parametrize(
    ("family", "projection", "dtype", "global_scale"),
    [
        ("nvfp4_a16", "up", torch.bfloat16, 512.0),
        ("nvfp4_a16", "down", torch.bfloat16, 512.0),
        ("nvfp4_a16", "down", torch.float16, 1.0),
        ("nvfp4", "down", torch.bfloat16, 512.0),
        ("bf16", "up", torch.bfloat16, 512.0),
    ],
)
def test_every_code_times_every_scale_passes_through_the_layer(
    backend, family, projection, dtype, global_scale
):
    """The gate is always 32 and the other projection divides by it, so token c reads column c."""
    table, diagonal = every_product(global_scale), constant(torch.eye(128), 1 / 32)
    up, down = (table, diagonal) if projection == "up" else (diagonal, table)
    weights = (constant(torch.ones(128, 128), 32.0), up, down)
    chosen = torch.arange(16) * 17 % 128  # every code once, and every block
    x = torch.eye(128, dtype=dtype)[chosen]
    batch = Batch(x, torch.zeros(16, 1, dtype=torch.int64), torch.ones(16, 1))
    y = batch.through(probe_layer(backend, family, K=1, weights=weights))
    assert torch.equal(y.float().cpu(), values_of(table)[0].T[chosen])


@pytest.mark.parametrize("family", ["nvfp4", "nvfp4_a16", "bf16"])
def test_gate_and_up_keep_their_own_global_scales(backend, family):
    gate, up, down = probe_weights()
    factors = torch.tensor([10.0, 1, 1, 20, 1, 0.125, 1, 1])
    up = replace(up, global_scale=up.global_scale * factors)
    batch = probe_batch((1, 1, 1, 1), ((0, -1), (3, -1), (5, -1), (2, -1)), (1.0, 0.0))
    layer = probe_layer(backend, family, weights=(gate, up, down))
    assert columns(batch.through(layer)) == [10, 80, 0.75, 3]


def test_the_token_scale_is_the_largest_of_gate_and_up(backend):
    token_scales, down_scales = torch.linspace(1e-3, 2e-3, 8), torch.linspace(0.01, 0.08, 8)
    for gate, up in ((3 * token_scales, token_scales), (token_scales, 3 * token_scales)):
        layer = probe_layer(backend, "nvfp4", weights=with_input_scales(gate, up, down_scales))
        assert layer.experts.token_scale == pytest.approx(6e-3)
    batch = probe_batch((0.3, 100))  # the second is clipped, as a token and again after FC1
    dense = reference.DenseExperts(
        *map(values_of, probe_weights()), "nvfp4", token_scale=6e-3, down_scales=down_scales
    )
    assert_rows_close(batch.through(layer), reference.moe(*batch, dense), "nvfp4")


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf])
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_input_scale_is_refused_and_its_expert_named(name, bad):
    weights = dict(zip(NAMES, with_input_scales(*torch.ones(3, 8)), strict=True))
    weights[name] = with_expert_5(weights[name], input_scale=bad)
    with pytest.raises(ValueError, match=f"{name}.input_scale of local expert 5 is {bad:.1f};"):
        Experts.from_quantized(**weights)


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_input_scale_is_refused(name):
    weights = with_input_scales(*(None if other == name else 0.01 for other in NAMES))
    with pytest.raises(ValueError, match=f"^{name} has no input_scale"):
        Experts.from_quantized(*weights)


@pytest.mark.parametrize("family", ["nvfp4_bf16tok", "nvfp4_a16", "nvfp4_a8"])
def test_families_without_calibration_ignore_input_scales(backend, family):
    weights = with_input_scales(None, torch.zeros(8), torch.full((8,), math.nan))
    layer = probe_layer(backend, family, weights=weights)
    assert columns(probe_batch().through(layer)) == [1.5, 7.5]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"global_scale": 0}, "the global scale 0.0"),
        ({"global_scale": -1}, "the global scale -1.0"),
        ({"global_scale": math.nan}, "the global scale nan"),
        ({"global_scale": math.inf}, "the global scale inf"),
        ({"scale": 0x7F}, "a negative or non-finite scale"),
        ({"scale": 0x80 | ONE}, "a negative or non-finite scale"),
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_weight_scale_is_refused_and_its_expert_named(name, fields, message):
    weights = dict(zip(NAMES, probe_weights(), strict=True))
    weights[name] = with_expert_5(weights[name], **fields)
    with pytest.raises(ValueError, match=f"^{name} of local expert 5 has {message};"):
        Experts.from_quantized(**weights)


@pytest.mark.parametrize("family", ["nvfp4", "nvfp4_a16"])
def test_an_expert_of_zeros_gives_zero(backend, family):
    weights = [with_expert_5(w, data=0, scale=0, global_scale=0) for w in probe_weights()]
    dense = Experts.from_dense(*map(values_of, weights), family).to(backend.device)
    for layer in (
        probe_layer(backend, family, weights=weights),
        MoE(dense, 8, 2, main_loop=backend.main_loop),
    ):
        assert columns(probe_batch().through(layer)) == [1.5, 1.5]


def test_an_expert_of_zeros_as_modelopt_writes_it():
    """It divides by the global scale of 0, which leaves NaN block scales and arbitrary codes."""
    zeros = stacked([Weight(*tiny_models.quantize(torch.zeros(32, 32))[:3])])
    assert_holds(Experts.from_quantized(zeros, zeros, zeros), torch.zeros(3, 1, 32, 32))


def activations(backend, family, **options):
    """What experts 0, 1 and 3 make of a gate of 32 and an up of -32."""
    gate, up, down = probe_weights()
    up = replace(up, global_scale=32 * up.global_scale)
    experts = Experts.from_quantized(gate, up, down, family, **options).to(backend.device)
    batch = probe_batch((-1,) * 3, ((0, -1), (1, -1), (3, -1)))
    batch = batch._replace(weights=torch.tensor([[32.0, 0], [16, 0], [8, 0]]))
    return columns(batch.through(MoE(experts, 8, 2, main_loop=backend.main_loop)))


def test_limits_are_in_real_units_and_belong_to_their_experts(backend):
    assert activations(backend, "nvfp4_a16") == [-1024] * 3
    assert activations(backend, "nvfp4_a16", limit=10) == [-100] * 3
    limits = [10, 20, 1, math.inf, 1, 1, 1, 1]
    assert activations(backend, "nvfp4_a16", limit=limits) == [-100, -400, -1024]


@pytest.mark.parametrize("shape", [(3, 80, 144), (1, 256, 512)])
def test_quantizing_equals_modelopt(device, shape):
    matrices = random_matrices(shape, 0)
    theirs = [[tiny_models.quantize(matrix) for matrix in w] for w in matrices]
    imported = Experts.from_quantized(*(stacked([Weight(*q[:3]) for q in w]) for w in theirs))
    assert_holds(Experts.from_dense(*(w.to(device) for w in matrices)), imported.dequantize())
    for got, w in zip(imported.dequantize(), theirs, strict=True):  # theirs rounds twice
        torch.testing.assert_close(got, torch.stack([q[3] for q in w]), rtol=3e-7, atol=0)


@pytest.fixture(scope="module", params=[MODELOPT, COMPRESSED], ids=["modelopt", "compressed"])
def checkpoints(request, tmp_path_factory):
    """A calibrated folder and a weight-only one, and the model that both hold."""
    folders = {calibrated: tmp_path_factory.mktemp("nvfp4") for calibrated in (True, False)}
    for calibrated, folder in folders.items():
        model = tiny_models.save_nvfp4(folder, request.param, calibrated)
    return folders, model


def tokens():
    return torch.randn(12, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16().float()


@pytest.mark.parametrize(
    ("calibrated", "asked", "family", "token_scale"),
    [
        (True, None, "nvfp4", EXPERTS / 32),
        (True, "nvfp4", "nvfp4", EXPERTS / 32),
        (True, "nvfp4_bf16tok", "nvfp4_bf16tok", None),
        (True, "nvfp4_a16", "nvfp4_a16", None),
        (True, "bf16", "bf16", None),
        (False, None, "nvfp4_a16", None),
        (False, "nvfp4", "nvfp4", None),
    ],
)
def test_a_checkpoints_family_and_weights(checkpoints, calibrated, asked, family, token_scale):
    folders, model = checkpoints
    layer = MoE.from_pretrained(folders[calibrated], LAYER, asked, device="cpu")
    assert (layer.experts.family.name, layer.experts.token_scale) == (family, token_scale)
    assert layer.shared.experts.family.name == "bf16"  # the checkpoint left it dense
    stored = tiny_models.moe_block(model).experts
    want = (*stored.gate_up_proj.chunk(2, 1), stored.down_proj)
    torch.testing.assert_close(layer.experts.dequantize(), want, rtol=1e-6, atol=0)


def test_a_weight_only_checkpoint_equals_the_block_in_transformers(checkpoints, where):
    folders, model = checkpoints
    y = MoE.from_pretrained(folders[False], LAYER, device=where)(tokens().to(where))
    assert reference.row_errors(y.cpu(), tiny_models.moe_output(model, tokens())).max() < 0.01


def test_a_calibrated_checkpoint_runs_on_its_input_scales(checkpoints, where):
    layer = MoE.from_pretrained(checkpoints[0][True], LAYER, device=where)
    routed = MoE(layer.experts, EXPERTS, 2)
    batch = Batch(tokens(), torch.arange(24).view(12, 2) % EXPERTS, torch.ones(12, 2))
    dense = reference.DenseExperts(
        *layer.experts.to("cpu").dequantize(),
        "nvfp4",
        token_scale=EXPERTS / 32,
        down_scales=(1 + torch.arange(EXPERTS)) / 8,
    )
    assert_rows_close(batch.through(routed), reference.moe(*batch, dense), "nvfp4")


def test_a_quantized_shared_expert_keeps_its_calibration(tmp_path):
    tiny_models.save_nvfp4(tmp_path, MODELOPT, scope="experts.")
    shared = MoE.from_pretrained(tmp_path, LAYER, device="cpu").shared.experts
    assert (shared.family.name, shared.token_scale) == ("nvfp4", (EXPERTS + 1) / 32)


def test_only_the_calibrated_family_needs_a_checkpoints_input_scales(tmp_path):
    tiny_models.save_nvfp4(tmp_path, MODELOPT)
    name = f"model.layers.{LAYER}.mlp.experts.5.down_proj.input_scale"
    want = MoE.from_pretrained(tmp_path, LAYER, "nvfp4_a16", device="cpu").experts.dequantize()
    for bad in (torch.tensor(0.0), torch.tensor(math.nan), None):
        tiny_models.edit_tensors(tmp_path, {name: bad})
        with pytest.raises(ValueError, match=name):
            MoE.from_pretrained(tmp_path, LAYER, device="cpu")
        assert_holds(MoE.from_pretrained(tmp_path, LAYER, "nvfp4_a16", device="cpu").experts, want)
