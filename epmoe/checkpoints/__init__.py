"""Reads one MoE layer from a safetensors checkpoint, an expert at a time."""

from epmoe.checkpoints.layer import CheckpointLayer, open_layer

__all__ = ["CheckpointLayer", "open_layer"]
