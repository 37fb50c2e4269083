"""Before SM89, Triton has no e4m3 type. A sparse layer's kernels are compiled for such a GPU, and nothing runs."""

import pytest
import torch

from ci.engines.vllm import engine as vllm_engine

pytestmark = pytest.mark.slow


def compile_the_norms():
    """The IR of each kernel that the layer's first step launches under our hooks, and vLLM's own error there."""
    from triton.compiler.errors import CompilationError
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.models.deepseek_v32 import attention
    from vllm.v1.worker.worker_base import WorkerBase

    from mla_core.testing import offline
    from mla_vllm.backend import indexer

    def normalise():
        q, latent, k_rope, index_key = (torch.zeros(2, width, dtype=torch.bfloat16) for width in (1536, 512, 64, 128))
        slots, lists = torch.arange(2), torch.zeros(2, 2048, dtype=torch.int32)
        operands = (slots, q, q[0], 1e-6, latent, latent[0], 1e-6, k_rope, k_rope)
        operands += (index_key, index_key[0], index_key[0], 1e-6, k_rope, lists)
        caches = {"indexer_k_cache": torch.zeros(1, 64, 132, dtype=torch.uint8), "mla_kv_cache_dtype": "fp8_ds_mla"}
        caches["mla_kv_cache"] = torch.zeros(1, 64, 656, dtype=torch.uint8)
        attention.fused_norm_rope(*operands, slot_mapping=slots, kv_c_out=latent, k_pe_out=k_rope, **caches)

    with offline.compiling_for(offline.GPUS["sm80"]) as kernels:
        with pytest.raises(CompilationError) as refusal:
            normalise()
        indexer.install()
        normalise()
        # A later engine without the flag gets vLLM's kernel back.
        WorkerBase(VllmConfig(device_config=DeviceConfig("cpu")), 0, 0, "")
        with pytest.raises(CompilationError):
            normalise()
    return {kernel.name: kernel.asm["ttgir"] for kernel in kernels}, str(refusal.value)


@pytest.mark.skipif(vllm_engine.ON_GPU, reason="vLLM would launch as this GPU does")
def test_what_is_left_of_vllms_kernels_compiles_for_sm80(pool, tmp_path):
    runner = vllm_engine.RUNNER._replace(preload=(), prepare=None)
    kernels, refusal = runner.run(compile_the_norms, log=tmp_path / "log", variables={"TRITON_INTERPRET": "0"})
    assert "fp8e4nv not supported" in refusal
    assert len(kernels) == 2 and "_fused_norm_rope_kernel" in kernels
    assert not [name for name, ir in kernels.items() if "f8E" in ir]
