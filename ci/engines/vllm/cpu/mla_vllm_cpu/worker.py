"""vLLM's CPU worker, without its compiled ops and with the GPU worker's shared scratch."""

import torch
from vllm.model_executor.determinism import batch_invariant
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from mla_vllm_cpu import indexer, products, ranks, stock

indexer.install()
products.allow_experts()
ranks.allow_data_parallel_experts()
batch_invariant.init_batch_invariance = lambda: None  # It would replace torch's own ops with GPU kernels.
_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class InterpreterWorker(CPUWorker):
    def init_device(self) -> None:
        init_workspace_manager(torch.device("cpu"))
        if self.parallel_config.decode_context_parallel_size > 1:
            ranks.allow_context_parallelism()
        if self.parallel_config.use_ubatching:
            ranks.allow_micro_batches()
        if self.model_config.quantization == "fp8":
            products.allow_block_fp8()
        if getattr(self.vllm_config.attention_config.backend, "name", None) == "TRITON_MLA":
            stock.install()
        super().init_device()
