"""What checkpoints call the tensors of an MoE block, and how they lay the experts out."""

import re
from dataclasses import dataclass, replace

# Leaves out vision towers and the `mtp.` draft model, whose layers also count from 0.
LAYER = re.compile(r"(?:(?:model|language_model|backbone)\.)*layers\.(\d{1,9})\.")


@dataclass(frozen=True)
class Layout:
    """The projections of a set of experts. A tensor's name is a projection's plus a suffix."""

    gate: str | None  # equal to `up` when one tensor holds both, the gate first
    up: str  # "{e}" stands for the expert's id
    down: str
    weight: str = ".weight"
    bias: str | None = None
    stacked: bool = False  # one [E, ...] tensor holds all the experts
    transposed: bool = False  # [in, out]
    interleaved: bool = False  # gate and up alternate

    @property
    def projections(self) -> list[str]:
        return [name for name in dict.fromkeys((self.gate, self.up, self.down)) if name]

    @property
    def stems(self) -> list[str]:
        """Every tensor's name starts with one of these."""
        return list(dict.fromkeys(name.partition("{e}")[0] for name in self.projections))

    def under(self, prefix: str) -> "Layout":
        gate = self.gate and prefix + self.gate
        return replace(self, gate=gate, up=prefix + self.up, down=prefix + self.down)

    def pattern(self) -> re.Pattern[str]:
        """Matches the name of any tensor of these experts, and captures its suffix."""
        names = "|".join(map(re.escape, self.projections)).replace(re.escape("{e}"), r"\d+")
        return re.compile(f"(?:{names})(.*)")


@dataclass(frozen=True)
class Naming:
    """The names in one MoE block. `shared` is relative to the layer, the rest to `block`."""

    block: str
    experts: Layout
    shared: Layout | None = None
    router: str = "gate"
    selection_bias: str = "gate.e_score_correction_bias"
    shared_gate: str | None = None
    expert_norm: str | None = None

    def scope(self, latent: bool) -> tuple[str, ...]:
        """How the names that epmoe reads start. Of a latent block, it reads only the experts."""
        if latent:
            return (f"{self.block}experts.",)
        return (self.block, *(self.shared.projections if self.shared else ()))


PROJ = Layout("gate_proj", "up_proj", "down_proj")
W132 = Layout("w1", "w3", "w2")
UNGATED = Layout(None, "up_proj", "down_proj")
SEPARATE = PROJ.under("experts.{e}.")
FUSED = Layout("gate_up_proj", "gate_up_proj", "down_proj", "", stacked=True).under("experts.")
FUSED_TRANSPOSED = replace(FUSED, transposed=True)


def _either(naming: Naming, other: Layout) -> tuple[Naming, Naming]:
    return naming, replace(naming, experts=other)


# Each model has its published naming and the one that transformers keeps in memory, which
# reaches the disk through `save_original_format=False`.
DEEPSEEK = _either(Naming("mlp.", SEPARATE, PROJ.under("mlp.shared_experts.")), FUSED)
QWEN = _either(
    Naming("mlp.", SEPARATE, PROJ.under("mlp.shared_expert."), shared_gate="shared_expert_gate"),
    FUSED,
)
MIXTRAL = tuple(
    Naming(block, experts, selection_bias="e_score_correction_bias")
    for block, experts in [("block_sparse_moe.", W132.under("experts.{e}.")), ("mlp.", FUSED)]
)
DEEPSEEK_V4 = (
    Naming(
        "ffn.",
        W132.under("experts.{e}."),
        W132.under("ffn.shared_experts."),
        selection_bias="gate.bias",
    ),
    *DEEPSEEK,
)
NEMOTRON = _either(
    Naming("mixer.", UNGATED.under("experts.{e}."), UNGATED.under("mixer.shared_experts.")),
    replace(UNGATED.under("experts."), weight="", stacked=True),
)
GRANITE = (
    Naming(
        "block_sparse_moe.",
        Layout("input_linear", "input_linear", "output_linear", stacked=True),
        router="router.layer",
    ),
    Naming("block_sparse_moe.", FUSED, router="router"),
    Naming("block_sparse_moe.", SEPARATE, router="router.layer"),  # as ModelOpt splits it
)
STEP = (
    Naming(
        "moe.",
        replace(PROJ, stacked=True),
        PROJ.under("share_expert."),
        selection_bias="router_bias",
    ),
    *DEEPSEEK,
)
# Quantizers split Llama 4's fused tensors into a linear layer per expert.
LLAMA4 = _either(
    Naming(
        "feed_forward.",
        FUSED_TRANSPOSED,
        PROJ.under("feed_forward.shared_expert."),
        router="router",
    ),
    SEPARATE,
)
GPT_OSS = (
    Naming("mlp.", replace(FUSED_TRANSPOSED, interleaved=True, bias="_bias"), router="router"),
)
MUSE_SPARK = (Naming("mlp.", FUSED, expert_norm="experts.post_expert_norm"),)
