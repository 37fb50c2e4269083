"""The packed formats against vLLM's own Triton writers and readers: the same bytes, and the same values from them.

vLLM's kernels run on the GPU where it has their types. Otherwise they run in Triton's interpreter, which is lent the
two conversions that it lacks. Its writers in CUDA and CuTe need a GPU.
"""

import dataclasses
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import mla_core as mla
from mla_core.formats.elements import FP4, to_fp4
from mla_core.formats.tokens import quantise
from mla_core.runtime.checks import FP8
from mla_core.testing.pools import OTHER_TOKENS, all_bytes, junk_cache, varied_keys

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM; `make test-engines` installs it"),
    pytest.mark.usefixtures("seed"),
]

SPECS = OTHER_TOKENS | {"656": mla.CacheSpec(dtype=FP8, format="fp8_ds_mla")}
SLOTS = 32


def lend_conversions():
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    convert = InterpreterBuilder.create_fp_to_fp

    def to_or_from_fp8(builder, source, target, rounding):
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.float8e4nv):
            return TensorHandle(quantise(torch.tensor(source.data), 1.0).view(torch.uint8).numpy(), tl.float8e4nv)
        if (source.dtype.scalar, target.scalar) == (tl.float8e4nv, tl.float32):
            return TensorHandle(torch.tensor(source.data).view(FP8).float().numpy(), tl.float32)
        return convert(builder, source, target, rounding)

    def to_fp4_pairs(asm, constraints, args, dtype, **_):
        """The instruction puts its first source in the high half."""
        high, low = (args[int(source[-1]) - 1] for source in asm.split("e2m1x2.f32")[1].split(";")[0].split(",")[1:])
        pairs = to_fp4(torch.stack([torch.tensor(part.handle.data) for part in (low, high)], 1)).view(torch.uint8)
        return tl.tensor(TensorHandle(pairs[:, 0].numpy(), tl.uint8), tl.block_type(tl.uint8, low.shape))

    InterpreterBuilder.create_fp_to_fp, tl.inline_asm_elementwise = to_or_from_fp8, to_fp4_pairs


@pytest.fixture(scope="module")
def interpreter():
    """vLLM takes Triton without a driver only if no GPU is visible when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), lend_conversions) as process:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {
                "TRITON_INTERPRET": "1",
                "CUDA_VISIBLE_DEVICES": "",
                "VLLM_NO_USAGE_STATS": "1",
            }.items():
                patch.setenv(name, value)
            process.submit(int).result()
        yield process


@pytest.fixture
def in_vllm(interpreter, device):
    def call(function, spec, *tensors):
        has_fp8 = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9)
        if has_fp8 and (spec.fields.latent.dtype != FP4 or function is cute_compressed_writer):
            return function(spec, *tensors)
        return interpreter.submit(function, spec, *(tensor.cpu() for tensor in tensors)).result().to(device)

    return call


def junk(spec, device):
    storage = junk_cache(spec, SLOTS, device).storage
    return storage.view(torch.uint8), all_bytes(storage)


def no_rotation(keys):
    """Positions, and a table whose angles are 0."""
    return torch.zeros(len(keys), dtype=torch.int64, device=keys.device), torch.eye(2).to(keys.device)[
        :1
    ].repeat_interleave(32, 1)


def window_writer(spec, slots, keys):
    from vllm.models.deepseek_v41.common.ops.cache_utils import quantize_and_insert_k_cache

    pages, whole = junk(spec, keys.device)
    quantize_and_insert_k_cache(keys, pages, slots, spec.page_size, bytes_per_token=spec.stored_width)
    return whole


def compressed_writer(spec, slots, keys):
    from vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache import rope_quant_insert

    pages, whole = junk(spec, keys.device)
    rope_quant_insert(keys, *no_rotation(keys), pages, slots, compress_ratio=1)
    return whole


def v32_writer(spec, slots, keys):
    """Under so large an epsilon, its norm only multiplies by 2^-30. A model with no rope part gives it zeros."""
    from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

    (pages, whole), (positions, table) = junk(spec, keys.device), no_rotation(keys)
    latent, k_rope = torch.nn.functional.pad(keys, (0, 576 - spec.width)).split([512, 64], 1)
    normed = (latent.float(), table.new_full([512], 2.0**30), 2.0**60)
    cache = {"slot_mapping": slots, "mla_kv_cache": pages, "mla_kv_cache_dtype": spec.format, "has_indexer": False}
    fused_norm_rope(positions, *normed, *normed, k_rope, table, None, None, None, 0.0, None, slots[:, None], **cache)
    return whole


def cuda_window_writer(spec, slots, keys):
    importlib.import_module("vllm._custom_ops")
    (pages, whole), q = junk(spec, keys.device), keys.new_zeros(len(keys), 8, 512)
    options = 8, 1e-6, spec.page_size, False, spec.stored_width == 528
    write = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert
    write(q, keys, pages.view(len(pages), -1), slots, *no_rotation(keys), *options)
    return whole


def cute_compressed_writer(spec, slots, keys):
    from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.quantize import store_compressed_records

    (pages, whole), (positions, table) = junk(spec, keys.device), no_rotation(keys)
    store_compressed_records(keys, positions, slots, table, 1, pages)
    return whole


def reader(spec, whole):
    from vllm.models.deepseek_v41.common.ops.cache_utils import dequantize_and_gather_k_cache_triton

    pages, own = junk(spec, whole.device)
    own.copy_(whole)
    out = whole.new_empty((1, SLOTS, 512), dtype=torch.bfloat16)
    table = torch.arange(len(pages), dtype=torch.int32, device=whole.device)[None]
    dequantize_and_gather_k_cache_triton(out, pages, table.new_tensor([SLOTS]), None, table, spec.page_size, 0)
    return out[0]


@pytest.mark.parametrize(
    ("name", "page_size", "writer"),
    [
        *((name, 16, v32_writer) for name in ("656", "656-no-rope", "352")),
        *((name, 16, window_writer) for name in ("584", "528")),
        *((name, 2, compressed_writer) for name in ("584", "528", "288")),
        *(pytest.param(name, 16, cuda_window_writer, marks=pytest.mark.hopper) for name in ("584", "528")),
        pytest.param("288", 16, cute_compressed_writer, marks=pytest.mark.hopper),
    ],
)
def test_vllm_writes_the_same_bytes(name, page_size, writer, in_vllm, device):
    spec = dataclasses.replace(SPECS[name], page_size=page_size)
    keys = varied_keys(spec.width, copies=2).to(device)
    keys = keys.where(keys != 0, 0)  # vLLM's rotation by 0 may lose the sign of a zero.
    cache, slots = junk_cache(spec, SLOTS, device), torch.randperm(SLOTS, device=device)[: len(keys)]
    cache.write(slots, *keys.split([512, spec.rope_dim], 1))
    assert torch.equal(all_bytes(cache.storage), in_vllm(writer, spec, slots, keys))


@pytest.mark.parametrize(("name", "page_size"), [("584", 2), ("528", 16), ("288", 16)])
def test_vllm_reads_the_same_values(name, page_size, in_vllm, device):
    spec = dataclasses.replace(SPECS[name], page_size=page_size)
    cache, slots = junk_cache(spec, SLOTS, device), torch.arange(SLOTS, device=device)
    cache.write(slots, *varied_keys(512, copies=5)[:SLOTS].to(device).split([512, 0], 1))
    assert torch.equal(cache.read(slots)[0], in_vllm(reader, spec, all_bytes(cache.storage)))
