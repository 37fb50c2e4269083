"""Every kernel config compiles for every GPU, fits it, and compiles once whatever the batch. Nothing runs.

A kernel takes seconds to compile. With COMPILE_PART=2/3, only the usual calls and the second third of the others do.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

import mla_core as mla
from mla_core import CacheSpec
from mla_core.absorbed import families
from mla_core.absorbed.shard import WHOLE
from mla_core.testing import offline
from mla_core.tuning.projection import BATCHES
from tests.kernels import compile_matrix as matrix
from tests.kernels import machine_code
from tests.kernels.compile_matrix import BF16, FP8
from tests.kernels.machine_code import count

pytestmark = pytest.mark.slow

WARM_UP, LATER = 1, (2, 3, 16, 17, 256)  # Batch sizes.
WATCHED = ("hopper_decode", "hopper_prefill", "score_rows", "fill_lists")  # On SM90, their machine code is read.


@pytest.fixture(scope="module")
def compiled():
    """Calls `compile_kernels` in a process without the interpreter, which Triton turns on when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"TRITON_INTERPRET": "0", "MLA_KERNELS": "auto", "MLA_CHECK": "0"}.items():
                patch.setenv(name, value)
            process.submit(int).result()

        def compile_and_check(arch, call, *case):
            kernels = process.submit(compile_kernels, arch, call, *case).result()
            assert not [kernel.name for kernel in kernels if kernel.compiled_late]
            assert max(kernel.shared_bytes for kernel in kernels) <= matrix.TARGETS[arch].shared_bytes
            if arch in ("sm80", "sm86", "gfx942", "gfx950"):  # Their FP8 is none, or may be another.
                assert not [kernel.name for kernel in kernels if kernel.has_fp8_type]
            return {kernel.name: kernel for kernel in kernels}

        yield compile_and_check


def each(usual, others):
    part, parts = map(int, os.environ.get("COMPILE_PART", "1/1").split("/"))
    return pytest.mark.parametrize("call", usual + others[part - 1 :: parts], ids=str)


@each(matrix.USUAL_DECODES, matrix.other_decodes())
def test_decode(call, compiled):
    assert_is_the_chosen_kernel(call, compiled(call.arch, decode, *call[1:]), "decode")


@each(matrix.USUAL_PREFILLS, matrix.other_prefills())
def test_prefill(call, compiled):
    assert_is_the_chosen_kernel(call, compiled(call.arch, extend, *call[1:]), "prefill")


@each(matrix.USUAL_MOVES, matrix.OTHER_MOVES)
def test_the_ops_that_move_rows(call, compiled):
    kernels = compiled(call.arch, move_rows, call.spec)
    assert kernels.keys() >= {"store_kernel", "read_kernel", "copy_kernel", "merge_pair_kernel", "find_pages"}
    assert kernels["read_kernel"].has_fp8_type == (call.spec.is_fp8 and call.arch in ("sm89", "sm90", "sm100", "sm120"))


@each([], list(offline.GPUS))
def test_the_projections(call, compiled):
    merging = "hopper_project" if call == "sm90" else "portable_project"
    assert compiled(call, project).keys() == {"store_kernel", "project_values", merging}


@each([], matrix.INDEXES)
def test_the_indexer(call, compiled):
    kernels = compiled(call.arch, index, *call[1:])
    assert len(kernels) == (6 if call.all_ops else 3)
    for kernel in (kernels["fill_lists"], kernels.get("score_rows", kernels["fill_lists"])):
        assert not kernel.sum_layouts, "the compiler chooses the order in which a token's heads are summed"
        assert bool(kernel.wgmma_loops) == (call.arch == "sm90")
        assert not count(kernel.wgmma_loops, "^(LDL|STL)"), "a wgmma loop spills"


def test_the_fp8_of_gfx942_is_refused():
    with pytest.raises(TypeError, match=r"dtype is torch\.float8_e4m3fnuz; it must be one of"):
        CacheSpec(dtype=torch.float8_e4m3fnuz)


def test_tritons_cache_notices_a_change_in_any_device_function():
    """It hashes what a kernel names. A function that it misses would stay stale on a user's disk after an upgrade."""
    script = """
        import sys, triton, mla_core
        names = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("mla_core.")]
        functions = {f for own in names for f in own.values() if isinstance(f, triton.JITFunction)}
        assert len([f.cache_key for f in functions if f.do_not_specialize]) > 10  # These are the kernels.
        print(*(f.__name__ for f in functions if f.hash is None and f.__module__.startswith("mla_core")), end="")
    """
    command, variables = [sys.executable, "-c", textwrap.dedent(script)], os.environ | {"TRITON_INTERPRET": "0"}
    assert subprocess.check_output(command, env=variables, text=True) == ""


def assert_is_the_chosen_kernel(call, kernels, op):
    assert f"{call.family()}_{op}" in kernels
    if call.family() == "hopper":
        assert_runs_at_speed(kernels[f"hopper_{op}"])
        assert not kernels[f"hopper_{op}"].unused_barriers, "see `ring.barriers`"


def assert_runs_at_speed(kernel):
    """ptxas reports none of these as an error."""
    # Only the last wgmma of a group signals the scoreboard, gsb0. Serialised, each is a group of its own.
    assert count(kernel.wgmma_loops, "GMMA(?!.*gsb0)"), "its wgmmas are serialised"
    # A wgmma takes its descriptors from up to four uniform registers. They should be computed there, not moved there.
    moves, wgmmas = count(kernel.wgmma_loops, "^R2UR"), count(kernel.wgmma_loops, "GMMA")
    assert moves < 2 * wgmmas, f"its {wgmmas} wgmmas need {moves} moves to uniform registers"
    assert kernel.loader_loops
    assert not count(kernel.wgmma_loops, "^(LDL|STL)"), "a wgmma loop spills"
    assert not count(kernel.loader_loops, "^(LDL|STL)"), "the loader's loop spills"


# The calls below vary all that an engine's batches vary: counts, strides that follow them, and where slices start.


def sliced(*shape, dtype=BF16):
    return torch.zeros(2, *shape, dtype=dtype)[1]


def head_major(tokens, heads, width, dtype=BF16):
    return torch.empty(heads, tokens, width, dtype=dtype).transpose(0, 1)


def decode(size, spec, query_dtype, heads, variant):
    integers = functools.partial(sliced, dtype=torch.int32)
    q = tuple(head_major(size, heads, width, query_dtype) for width in (spec.latent_dim, spec.rope_dim))
    cache, out = mla.KVCache.allocate(spec, size, "cpu", torch.ones(1)), sliced(size, heads, spec.latent_dim)
    if "sparse" in variant:
        options = {"lengths": integers(size), "out": out, "return_lse": True}
        if variant == "sparse-options":
            extra, sinks = (cache, integers(size, 2 * size), integers(size)), sliced(heads, dtype=torch.float32)
            options |= {"extra": extra, "sinks": sinks, "batch_invariant": True}
        mla.sparse_attention(q, cache, integers(size, size), scale=1.0, **options)
        return
    options = {"tree": {"tree_mask": sliced(size, dtype=torch.int64)}, "shard": {"shard": mla.Shard(1, 3, 2)}}
    options["sharing-tree"] = options["tree"]
    modes = {"batch_invariant": variant == "invariant", "share_prefixes": "sharing" in variant}
    builder = mla.MetadataBuilder(spec, heads, max(LATER), max(LATER), "cpu", **modes)
    step = builder.build(integers(size, size), integers(size), integers(size + 1), 1, **options.get(variant, {}))
    mla.decode(q, cache, step, scale=1.0, out=out, return_lse=True)


def extend(size, nope, rope, value, heads=6):
    spec = CacheSpec(latent_dim=64, rope_dim=rope)
    query_lens, prefix_lens = ([size, 1, 2][:size], [37 * size, 0, 16][:size])
    tokens, table = sum(query_lens), sliced(len(query_lens), size, dtype=torch.int32)

    def up_project(latent):
        return torch.empty(len(latent), heads, nope + value, dtype=BF16).split([nope, value], -1)

    plan = mla.ExtendPlan(spec, table, query_lens, prefix_lens, heads=heads, chunk_tokens=4096)
    new = sliced(tokens, heads, nope + rope), sliced(tokens, 64), sliced(tokens, rope)
    mla.extend(*new, mla.KVCache.allocate(spec, 2, "cpu"), plan, up_project, scale=1.0)


def move_rows(size, spec, heads=6):
    cache, slots = mla.KVCache.allocate(spec, 2, "cpu"), sliced(size, dtype=torch.int64)
    keys = slots[size // 2 :], sliced(size, spec.latent_dim), sliced(size, spec.rope_dim)
    q_latent, q_rope = head_major(size, heads, spec.latent_dim), sliced(size, heads, spec.rope_dim)
    style, q_scale = ("gptj", 0.5) if spec.is_fp8 else ("neox", None)
    rotation = {"rotary": mla.Rotary(torch.zeros(4, spec.rope_dim), style), "positions": slots}
    mla.update_cache(cache, *keys, q_latent, q_rope, **rotation, q_factor=sliced(size), q_scale=q_scale)
    mla.update_cache_(cache, *keys, q_rope, **rotation)
    cache.write(*keys, skip_slot=size)
    cache.read(slots)
    cache.copy(slots, slots)
    lses = [sliced(size, heads, dtype=torch.float32), torch.zeros(heads, size).T]
    mla.merge([q_latent, sliced(size, heads, spec.latent_dim)], lses)
    mla.page_table_from_slots(sliced(2, 64 * size + size % 2, dtype=torch.int32), slots, slots, 64)
    mla.pack_tree_mask(sliced(size, min(size, 64), dtype=torch.bool))


def project(size, heads=16, nope=384, value=256):
    """The widest heads take the most shared memory. The first call meets every config, as `warm_up` does."""
    cache, integers = mla.KVCache.allocate(CacheSpec(), 2, "cpu"), functools.partial(sliced, dtype=torch.int32)
    w_uk, w_uv = sliced(heads, nope + value, 512).split([nope, value], 1)
    builder = mla.MetadataBuilder(cache.spec, heads, 256, 256, "cpu", share_prefixes=True)
    step = mla.Step(builder, integers(1, 1), integers(1), integers(2), 1, True, None, WHOLE)
    builder.planned, options = None, {"rotary": mla.Rotary(torch.zeros(4, 64)), "q_scale": 0.5, "w_uk": w_uk}
    for tokens in BATCHES if size == WARM_UP else [size]:
        slots, q = sliced(tokens, dtype=torch.int64), sliced(tokens, heads, nope + 64).split([nope, 64], -1)
        mla.update_cache(cache, slots, sliced(tokens, 512), sliced(tokens, 64), *q, positions=slots, **options)
        with contextlib.ExitStack() as others:  # `test_decode` compiles these.
            for family, method in itertools.product(families.FAMILIES, ("attend", "combine")):
                others.enter_context(mock.patch.object(family, method))
            mla.decode(sliced(tokens, heads, 576), cache, step, scale=1.0, w_uv=w_uv.mT)


def index(size, heads, page_size, all_ops):
    integers = functools.partial(sliced, dtype=torch.int32)
    cache, weights = torch.zeros(size, page_size, 132, dtype=torch.uint8), sliced(size, heads, dtype=torch.float32)
    batch = sliced(size, heads, 128, dtype=FP8), weights, cache, integers(size, size), integers(size)
    mla.select_keys(*batch, integers(size + 1), size, top_k=2048)
    if all_ops:
        mla.score_keys(*batch, integers(size + 1), size, out=sliced(size, size, dtype=torch.float32))
        mla.write_index_keys(cache, integers(size), sliced(size, 128), skip_slot=size)
        mla.quantise_index_query(head_major(size, heads, 128), weights)


def compile_kernels(arch, call, *case):
    watched = WATCHED if arch == "sm90" else ()
    with offline.compiling_for(matrix.TARGETS[arch], optimised=watched) as kernels:
        call(WARM_UP, *case)
        warm = list(kernels)
        for size in LATER:
            call(size, *case)
    return [machine_code.read(kernel, kernel not in warm, kernel.name in watched) for kernel in dict.fromkeys(kernels)]
