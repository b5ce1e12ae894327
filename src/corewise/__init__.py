"""Language models on CPUs, with kernels compiled for the machine they run on."""

from corewise._errors import CorewiseError

__version__ = "0.1.0"
__all__ = ["CorewiseError"]
