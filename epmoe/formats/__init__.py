"""Number formats, families and activations, as data."""

from epmoe.formats.activations import ACTIVATIONS, Activation
from epmoe.formats.families import BF16, FAMILIES, FORMATS, FP8, MXFP4, MXFP8, NVFP4, Family, Format
from epmoe.formats.tensors import FLOAT_DTYPES, Expert, Matrix, Norm, Rows, Staging, Weight

__all__ = [
    "ACTIVATIONS",
    "BF16",
    "FAMILIES",
    "FLOAT_DTYPES",
    "FORMATS",
    "FP8",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "Activation",
    "Expert",
    "Family",
    "Format",
    "Matrix",
    "Norm",
    "Rows",
    "Staging",
    "Weight",
]
