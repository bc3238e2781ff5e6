"""The specification, in plain torch. It shares no code with the rest of epmoe."""

from epmoe.reference.layer import DenseExperts, moe, row_errors
from epmoe.reference.nvfp4 import fake_quantize, quantize
from epmoe.reference.routing import route

__all__ = ["DenseExperts", "fake_quantize", "moe", "quantize", "route", "row_errors"]
