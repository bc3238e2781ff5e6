"""Quantizing, normalizing and writing tokens where the next stage reads them."""

from epmoe.staging.megamoe import prepare_megamoe_nvfp4_inputs, prepare_megamoe_nvfp4_with_norm

__all__ = ["prepare_megamoe_nvfp4_inputs", "prepare_megamoe_nvfp4_with_norm"]
