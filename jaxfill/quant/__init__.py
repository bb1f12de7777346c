"""Packed int4 and FP8 weights, and the matmuls that use them without unpacking a whole model."""

from jaxfill.quant.device import for_device, use_kernel
from jaxfill.quant.grouped import grouped_matmul
from jaxfill.quant.linear import matmul
from jaxfill.quant.weights import (
    Fp8,
    Int4,
    KernelInt4,
    Weight,
    dequantize,
    granule,
    partition_specs,
    pick,
    quantize_int4,
    shape_of,
)

__all__ = [
    "Fp8",
    "Int4",
    "KernelInt4",
    "Weight",
    "dequantize",
    "for_device",
    "granule",
    "grouped_matmul",
    "matmul",
    "partition_specs",
    "pick",
    "quantize_int4",
    "shape_of",
    "use_kernel",
]
