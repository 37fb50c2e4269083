"""From the model's index keys and queries, already normalised and rotated, to the FP8 that is scored."""

import torch
import triton

from mla_core.formats.index_keys import WIDTH
from mla_core.indexer.pages import check_cache, pool_of
from mla_core.kernels.common.rows import rows_of
from mla_core.kernels.indexer.quantise import quantise_queries, store_index_keys
from mla_core.reference import indexer as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import FLOATS, FP8
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate, launch, operand
from mla_core.runtime.slots import check_new_slots
from mla_core.tuning.indexer import QUANTISED_ROWS

MAX_TOKENS, MAX_ROWS = 1 << 24, 1 << 30


@opaque(writes=("index_cache",))
@bound
def write_index_keys(
    index_cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, *, skip_slot: int | None = None
) -> None:
    """Quantises `keys`, `[T, 128]`, and stores them at `slots`. One launch and no sync.

    `index_cache` is uint8 `[pages, page_size, 132]`. A key whose slot is missing, negative, past the pool or
    `skip_slot` is not stored.
    """
    check_cache(index_cache)
    device, capacity = index_cache.device, index_cache.shape[0] * index_cache.shape[1]
    checks.tensor("keys", keys, ("tokens", WIDTH), FLOATS, device)
    checks.integer("the token count of keys", len(keys), 0, MAX_TOKENS)
    skip_slot = check_new_slots(slots, len(keys), capacity, device, skip_slot)
    if devices.uses_reference(device):
        reference.write_index_keys(index_cache, slots, keys, skip_slot)
    elif count := len(slots):
        operands = (pool_of(index_cache), rows_of(keys), slots, count, skip_slot, capacity)
        launch(store_index_keys, (triton.cdiv(count, QUANTISED_ROWS),), device, *operands, QUANTISED_ROWS)


def _empty_query(q: torch.Tensor, **_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return allocate(tuple(q.shape), FP8, q.device), allocate(tuple(q.shape[:2]), torch.float32, q.device)


@opaque(_empty_query)
@bound
def quantise_index_query(
    q: torch.Tensor, weights: torch.Tensor, *, scale: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The FP8 query and the float32 weights that `score_keys` and `select_keys` take. One launch and no sync.

    `q` is `[T, H, 128]` and `weights` `[T, H]`. Each weight is multiplied by its head's FP8 scale, and by `scale`.
    """
    tokens, heads = check_query(q, weights, FLOATS, FLOATS)
    scale = checks.positive("scale", scale)

    if devices.uses_reference(q.device):
        return reference.quantise_index_query(q, weights, scale)
    q_out, weights_out = _empty_query(q)
    if tokens:
        operands = (rows_of(q), weights, weights.stride(0), scale, operand(q_out), weights_out, tokens, heads)
        launch(quantise_queries, (triton.cdiv(tokens * heads, QUANTISED_ROWS),), q.device, *operands, QUANTISED_ROWS)
    return q_out, weights_out


def check_query(
    q: torch.Tensor, weights: torch.Tensor, q_dtypes: tuple[torch.dtype, ...], weight_dtypes: tuple[torch.dtype, ...]
) -> tuple[int, int]:
    """Returns how many tokens and heads it has."""
    checks.tensor("q", q, ("tokens", "heads", WIDTH), q_dtypes)
    tokens, heads, _ = q.shape
    checks.integer("q's head count", heads, 1, MAX_ROWS)
    checks.integer("q's token count", tokens, 0, min(MAX_TOKENS, MAX_ROWS // heads))
    checks.tensor("weights", weights, (tokens, heads), weight_dtypes, q.device)
    return tokens, heads
