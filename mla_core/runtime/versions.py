"""Checks torch and Triton on import. The package's requirements do not, so that installing it never replaces them."""

import warnings

import torch
from packaging.version import Version

try:
    import triton
except ModuleNotFoundError as error:
    error.add_note(
        "mla-core needs Triton, which comes with torch's builds for CUDA and ROCm, but not with its CPU build."
    )
    raise

OLDEST_TORCH, OLDEST_TRITON, NEWEST_TRITON = "2.11", "3.6", "3.9"


def _release(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]


for module, oldest in ((torch, OLDEST_TORCH), (triton, OLDEST_TRITON)):
    if _release(module.__version__) < _release(oldest):
        raise ImportError(f"mla-core needs {module.__name__} {oldest} or later, and this is {module.__version__}")
if _release(triton.__version__) > _release(NEWEST_TRITON):
    warnings.warn(
        f"mla-core was tested with triton {OLDEST_TRITON} to {NEWEST_TRITON}, and this is {triton.__version__}: "
        "run `mla-core check`",
        stacklevel=1,
    )
