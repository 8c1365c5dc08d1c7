"""Facts about dtypes, which are passed around by their NumPy names."""

import functools
import math
from typing import Any, NamedTuple


class FloatFormat(NamedTuple):
    epsilon: float
    """The spacing of the values between 1 and 2."""
    min_spacing: float
    """The spacing of the subnormal values."""


FLOAT_FORMATS = {
    "float64": FloatFormat(2.0**-52, 0.0),
    "float32": FloatFormat(2.0**-23, 2.0**-149),
    "float16": FloatFormat(2.0**-10, 2.0**-24),
    "bfloat16": FloatFormat(2.0**-7, 2.0**-133),
    "float8_e4m3fn": FloatFormat(2.0**-3, 2.0**-9),
    "float8_e4m3fnuz": FloatFormat(2.0**-3, 2.0**-10),
    "float8_e5m2": FloatFormat(2.0**-2, 2.0**-16),
    "float8_e5m2fnuz": FloatFormat(2.0**-2, 2.0**-17),
}
HALF_DTYPES = frozenset({"float16", "bfloat16"})
SINGLE_DTYPES = frozenset(FLOAT_FORMATS) - {"float64"}
"""Floating-point dtypes whose results are float32."""
FLOAT32_EXACT_DTYPES = SINGLE_DTYPES | {"bool", "int8", "uint8", "int16", "uint16"}
"""Dtypes whose values float32 represents exactly."""

EPSILON = FLOAT_FORMATS["float64"].epsilon
UNIT_ROUNDOFF = {"float32": 2.0**-24, "float64": 2.0**-53}
FLOAT32_RANGE = (1.2e-38, 3.4e38)


def get_dtype_name(array: Any) -> str:
    """The array's dtype as NumPy spells it, in any library and byte order."""
    return format_dtype(array.dtype)


@functools.lru_cache(typed=True)
def format_dtype(dtype: Any) -> str:
    return getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]


def get_output_dtype(input_dtype: str) -> str:
    return "float32" if input_dtype in SINGLE_DTYPES else "float64"


def round_to_dtype(value: float, dtype: str) -> float:
    """The nearest value of a floating-point dtype, whatever its range. Other dtypes keep it."""
    if dtype not in SINGLE_DTYPES:
        return value
    epsilon, min_spacing = FLOAT_FORMATS[dtype]
    spacing = max(math.ldexp(epsilon, math.frexp(value)[1] - 1), min_spacing)
    return round(value / spacing) * spacing


def promote_dtypes(first: str, second: str) -> str:
    """The input dtype of two sets of rows together."""
    if first == second:
        return first
    both = {first, second}
    return "float32" if both & SINGLE_DTYPES and both <= FLOAT32_EXACT_DTYPES else "float64"
