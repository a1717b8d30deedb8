"""The dtypes that kernels take, by the names that PyTorch and NumPy share."""

from typing import Any

from postlude._errors import ArgumentError

DTYPES = frozenset(
    {"bool", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)


def dtype_name(dtype: Any) -> str:
    """The name that PyTorch and NumPy share, from either's dtype, a scalar type or that name."""
    if hasattr(dtype, "dtype") and not isinstance(dtype, type):
        raise ArgumentError("an array was given where a dtype is needed; pass its .dtype")
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    name = {"float": "float64", "int": "int64", "bool_": "bool"}.get(name, name)
    if name not in DTYPES:
        raise ArgumentError(f"dtype {name} is not supported; cast to one of {', '.join(sorted(DTYPES))}")
    return name
