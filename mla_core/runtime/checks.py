"""Argument checks. Each error names the argument, what came and what would do."""

from collections.abc import Collection, Sequence

import torch
from torch.compiler import is_dynamo_compiling

from mla_core import settings

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
NO_PAGE = 1 << 40  # Past any pool, and small enough that its slots have 64 bits.
MAX_LENGTH = 1 << 30  # Of a request; keeps positions within 32 bits.
LEAST_SCALE, MOST_SCALE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max

Scale = float | torch.Tensor
"""A factor from stored to real values: a number, or a one-element float32 tensor on the device."""


def tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """As `strided`, and the last stride must be 1."""
    strided(name, value, shape, dtypes, device)
    assert isinstance(value, torch.Tensor)
    if value.stride()[-1] != 1 and value.shape[-1] > 1 and value.numel():
        raise ValueError(f"{name} has strides {value.stride()}; its last stride must be 1")


def strided(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Checks a tensor's dtype, device and shape. A size such as "tokens" is free."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {_either(dtypes)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}")
    sizes = value.shape
    if sizes != shape and not _fits(sizes, shape):
        raise ValueError(f"{name} has shape {list(sizes)}; it must be [{', '.join(map(str, shape))}]")


def writable(name: str, tensor: torch.Tensor) -> None:
    """Refuses an expanded view, whose rows are all the same memory."""
    strides = tensor.stride()
    if 0 in strides and tensor.numel() and any(n > 1 and not s for n, s in zip(tensor.shape, strides, strict=True)):
        raise ValueError(f"{name} has strides {strides}; it is written, so its rows must not share memory")


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}; got {type(value).__name__}")


def dtype(name: str, value: object, dtypes: Collection[torch.dtype]) -> None:
    if value not in dtypes:
        raise TypeError(f"{name} is {value!r}; it must be {_either(dtypes)}")


def integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < least or (most is not None and value > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value}; it must be {bounds}")


def positive(name: str, value: object) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    if not LEAST_SCALE <= value <= MOST_SCALE:
        raise ValueError(f"{name} is {value}; it must be positive and finite in float32")
    return float(value)


def scale(name: str, value: object, device: torch.device) -> Scale:
    if not isinstance(value, torch.Tensor):
        return positive(name, value)
    if value.dtype != torch.float32:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be a number or a torch.float32 tensor")
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}; it must have one element")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}")
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """Checks a name, whatever its letter case and surrounding spaces, and returns it as `choices` spells it."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string; got {type(value).__name__}")
    cleaned = value.strip().lower()
    if cleaned not in choices:
        raise ValueError(f"{name} is {value!r}; it must be {_either(choices)}")
    return cleaned


def requests(
    page_table: torch.Tensor, kv_lens: object, query_starts: object, max_query_len: object, device: torch.device
) -> int:
    """Checks the arguments that describe a batch, and returns its size."""
    tensor("page_table", page_table, ("requests", "pages"), INDICES, device)
    tensor("kv_lens", kv_lens, (size := page_table.shape[0],), INDICES, device)
    tensor("query_starts", query_starts, (size + 1,), INDICES, device)
    integer("max_query_len", max_query_len, 0)
    return size


def values_wanted(device: torch.device) -> bool:
    """Whether to check values that live on the device. A graph that is being traced or captured cannot sync."""
    if is_dynamo_compiling() or not settings.check_values():
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def within(name: str, values: torch.Tensor, least: int, most: int) -> None:
    """Checks that every value is in range. It reads them back, so call it only if `values_wanted`."""
    for extreme in map(int, values.aminmax() if values.numel() else ()):  # In the values' dtype, a bound could wrap.
        if not least <= extreme <= most:
            raise ValueError(f"{name} holds {extreme}; each must be from {least} to {most}")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    # Every op runs this several times, and `all` is slower.
    for index, wanted in enumerate(shape):  # noqa: SIM110
        if type(wanted) is not str and sizes[index] != wanted:
            return False
    return True


def _either(options: Collection[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last
