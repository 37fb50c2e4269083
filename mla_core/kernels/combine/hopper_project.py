"""`portable_project` with layouts in which neither a partial nor the matrix passes through shared memory.

Each warp takes a slice of the latent. The eight lanes are the columns of an `mma`'s second operand, in which a thread
holds eight neighbouring values of one lane: what one load brings. The matrix is the first operand, transposed. Only
the warps' products are exchanged, and added up.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from mla_core.kernels.combine.partials import LANES, Lanes, MergeConfig, find_runs, in_two_terms, merge_lanes
from mla_core.kernels.common import pieces
from mla_core.kernels.common.numerics import narrow, scalar
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.projection import Matrices, ProjectionConfig, address, locate
from mla_core.kernels.common.rows import Rows, row_start


@gluon.jit(do_not_specialize=["plan", "tokens", "height"])
def hopper_project(
    plan: gl.tensor,
    tokens: gl.tensor,
    height: gl.tensor,
    attended: Output,
    scale: gl.tensor,
    w_uv: Matrices,
    out: Rows,
    config: ProjectionConfig,
    merge: MergeConfig,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    SLICE: gl.constexpr = config.depth // WARPS
    MATRIX: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])  # [warps, columns, slice]
    LATENTS: gl.constexpr = gl.BlockedLayout([1, 8, 1], [1, 4, 8], [WARPS, 1, 1], [1, 2, 0])  # [warps, slice, lanes]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])

    admit_next_kernel()
    head, tile, first_column = locate(gl.program_id(0), config)
    first_token = tile * config.tokens
    inner = _axis(0, WARPS, MATRIX) * SLICE + _axis(2, SLICE, MATRIX)
    column = first_column + _axis(1, config.columns, MATRIX)
    matrix = gl.load(address(w_uv, head, inner, column), column < config.width, 0.0)
    worker, scale = pieces.read_worker(plan, 0), scalar(scale)
    lanes = _find_lanes(plan, tokens, height, head, first_token, config, merge, LATENTS)
    await_previous_kernel()

    inner = _axis(0, WARPS, LATENTS) * SLICE + _axis(1, SLICE, LATENTS)
    leads = first_column == 0
    sums, share, whole = merge_lanes(attended, worker, config.heads, tokens, head, lanes, inner, leads, merge)
    terms = in_two_terms(sums * (gl.convert_layout(share, LATENTS) * scale) + whole, matrix.dtype)
    matrix = gl.convert_layout(matrix, gl.DotOperandLayout(0, MMA, 8))
    products = gl.zeros([WARPS, config.columns, LANES], gl.float32, MMA)
    for term in gl.static_range(2):
        products = mma_v2(matrix, gl.convert_layout(terms[term], gl.DotOperandLayout(1, MMA, 8)), products)
    products = gl.sum(products.reshape(WARPS, config.columns, config.tokens, merge.lanes), 3)
    _add_and_store(out, products, tokens, head, first_token, first_column, config)


@gluon.jit
def _find_lanes(
    plan: gl.tensor,
    tokens: gl.tensor,
    height: gl.tensor,
    head: gl.tensor,
    first_token: gl.tensor,
    config: ProjectionConfig,
    merge: MergeConfig,
    LATENTS: gl.constexpr,
) -> Lanes:
    """The warps divide the search between them, and then each gets all of its results."""
    ALONG: gl.constexpr = min(gl.num_warps(), 8)
    SEARCH: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps() // ALONG, ALONG], [1, 0])
    EACH: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, LATENTS))
    token = first_token + gl.arange(0, LANES, gl.SliceLayout(1, SEARCH))[:, None] // merge.lanes
    record = gl.arange(0, merge.search, gl.SliceLayout(0, SEARCH))[None, :]
    own, group = find_runs(plan, config.heads, tokens, head, token, record, height, merge)
    own, group = gl.convert_layout(own, EACH)[None, :][:, None, :], gl.convert_layout(group, EACH)[None, :][:, None, :]
    lane = _axis(2, LANES, LATENTS)
    return Lanes(first_token + lane // merge.lanes, lane % merge.lanes, own, group)


@gluon.jit
def _add_and_store(
    out: Rows,
    products: gl.tensor,
    tokens: gl.tensor,
    head: gl.tensor,
    first_token: gl.tensor,
    first_column: gl.tensor,
    config: ProjectionConfig,
) -> None:
    """`products` is `[warps, columns, tokens]`. Triton's own sum across warps would meet 32-way bank conflicts."""
    WARPS: gl.constexpr = gl.num_warps()
    ALONG: gl.constexpr = min(WARPS, max(config.columns // 32, 1))
    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 32, 1], [1, ALONG, WARPS // ALONG], [1, 2, 0])
    VALUES: gl.constexpr = gl.SliceLayout(0, GATHERED)
    values = narrow(gl.sum(gl.convert_layout(products, GATHERED), 0), out.base.dtype.element_ty)
    column = first_column + gl.arange(0, config.columns, gl.SliceLayout(1, VALUES))[:, None]
    token = first_token + gl.arange(0, config.tokens, gl.SliceLayout(0, VALUES))[None, :]
    gl.store(row_start(out, token, head) + column, values, (token < tokens) & (column < config.width))


@gluon.jit
def _axis(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indices along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
