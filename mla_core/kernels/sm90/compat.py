"""The Gluon names that moved between Triton 3.6 and 3.9."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _first(owner: object, *names: str) -> Any:
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


sync_partition = _first(gl, "barrier", "thread_barrier")
reinterpret = _first(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
tma_load = _first(tma, "async_load", "async_copy_global_to_shared")
copy_async = _first(async_copy, "async_load", "async_copy_global_to_shared")
