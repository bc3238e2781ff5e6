"""A family says where a layer rounds: its weights, the tokens it sends, and FC1's output."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    block: int | None = None  # values along a row that share one scale byte

    @property
    def scaled(self) -> bool:
        return self.block is not None


BF16 = Format("bf16", 16)
NVFP4 = Format("nvfp4", 4, block=16)


@dataclass(frozen=True)
class Family:
    name: str
    weights: Format
    tokens: Format
    intermediate: Format
    # Whether calibrated activation scales are used, given any. Otherwise each row has its own.
    calibrated: bool = False


FAMILIES = {
    family.name: family
    for family in (
        Family("nvfp4", NVFP4, NVFP4, NVFP4, calibrated=True),
        Family("nvfp4_bf16tok", NVFP4, NVFP4, NVFP4),
        Family("nvfp4_a16", NVFP4, BF16, BF16),
        Family("bf16", BF16, BF16, BF16),
    )
}
