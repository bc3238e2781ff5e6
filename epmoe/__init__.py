"""An expert-parallel Mixture-of-Experts layer for inference."""

from epmoe import reference, staging
from epmoe.comm.fabric import Inputs
from epmoe.comm.group import ExpertGroup
from epmoe.errors import GroupError
from epmoe.experts import Experts
from epmoe.formats import Weight
from epmoe.layer import MoE
from epmoe.memory import memory_needed
from epmoe.router import Router

__all__ = [
    "ExpertGroup",
    "Experts",
    "GroupError",
    "Inputs",
    "MoE",
    "Router",
    "Weight",
    "memory_needed",
    "reference",
    "staging",
]
