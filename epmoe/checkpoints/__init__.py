"""Reads one MoE layer from a safetensors checkpoint, an expert at a time."""

from epmoe.checkpoints.experts import Expert
from epmoe.checkpoints.layer import CheckpointLayer, open_layer

__all__ = ["CheckpointLayer", "Expert", "open_layer"]
