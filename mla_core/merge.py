"""Attention over a union of disjoint sets of keys, from attention over each set."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton

from mla_core.kernels.combine.merge import merge_pair_kernel
from mla_core.kernels.common.rows import rows_of
from mla_core.reference import merge as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate, launch
from mla_core.tuning import copying

Part = tuple[torch.Tensor, torch.Tensor]


@opaque(lambda outs, lses, **_: (outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)))
@bound
def merge(
    outs: Sequence[torch.Tensor] | torch.Tensor,
    lses: Sequence[torch.Tensor] | torch.Tensor,
    *,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges partial outputs, `[T, H, D]`, by their natural-log LSEs, float32 `[T, H]` with any strides.

    Where a part's LSE is infinite, the part drops out whatever its output holds; a row with no part left is 0 with
    LSE -inf. A NaN stays NaN. The result has the dtype of `out`, which may be one of the parts, or else of the first.
    """
    parts = _checked_parts(outs, lses)
    first = parts[0][0]
    if out is None:
        out = allocate(first.shape, first.dtype, first.device)
    else:
        checks.tensor("out", out, first.shape, checks.FLOATS, first.device)
        checks.writable("out", out)

    if devices.uses_reference(first.device):
        merged, lse = reference.merge(*zip(*parts, strict=True))
        return out.copy_(merged), lse
    # The running result stays in float32, and `out` is written only once every other part has been read.
    running, *others = parts
    if len(others) > 1:
        scratch = allocate(first.shape, torch.float32, first.device)
        for part in others[:-1]:
            running = merge_pair(running, part, scratch)
    return merge_pair(running, others[-1] if others else None, out)


def _checked_parts(
    outs: Sequence[torch.Tensor] | torch.Tensor, lses: Sequence[torch.Tensor] | torch.Tensor
) -> list[Part]:
    for name, value in (("outs", outs), ("lses", lses)):
        if not isinstance(value, Sequence | torch.Tensor):
            raise TypeError(f"{name} must be a sequence of tensors; got {type(value).__name__}")
    if not len(outs) or len(lses) != len(outs):
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}; they must have the same number, at least 1")
    checks.tensor("outs[0]", outs[0], ("tokens", "heads", "width"), checks.FLOATS)
    shape, device = outs[0].shape, outs[0].device
    parts = list(zip(outs, lses, strict=True))
    for index, (out, lse) in enumerate(parts):
        checks.tensor(f"outs[{index}]", out, shape, checks.FLOATS, device)
        checks.instance(name := f"lses[{index}]", lse, torch.Tensor)
        if lse.shape != shape[:2]:
            raise ValueError(f"{name} has shape {list(lse.shape)}; it must be {list(shape[:2])}, tokens by heads")
        checks.tensor(name, lse[..., None], (*shape[:2], 1), (torch.float32,), device)  # With any strides.
    return parts


def merge_pair(a: Part, b: Part | None, out: torch.Tensor, sinks: torch.Tensor | None = None) -> Part:
    """One launch on parts that have been checked. `sinks` has a logit for each head, which is a part with no values."""
    tokens, heads, width = out.shape
    lse = allocate((tokens, heads), torch.float32, out.device)
    if tokens and heads:
        config = copying.merge(width)
        launch(
            merge_pair_kernel,
            (triton.cdiv(tokens * heads, config.rows),),
            out.device,
            *_operands(a),
            *_operands(b),
            rows_of(out),
            lse,
            sinks,
            tokens,
            HEADS=heads,
            WIDTH=width,
            ROWS=config.rows,
            COLUMNS=config.columns,
            num_warps=config.warps,
        )
    return out, lse


def _operands(part: Part | None) -> tuple[object, ...]:
    return (None, None, 0, 0) if part is None else (rows_of(part[0]), part[1], *part[1].stride())
