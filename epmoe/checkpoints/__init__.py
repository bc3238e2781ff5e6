"""Reads one MoE layer from a safetensors checkpoint, an expert at a time."""

from epmoe.checkpoints.checkpoint import Checkpoint
from epmoe.checkpoints.layer import CheckpointLayer, open_layer

__all__ = ["Checkpoint", "CheckpointLayer", "open_layer"]
