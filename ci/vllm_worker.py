"""A vLLM worker that holds no more GPU memory than it uses, so that ten of them can start at once."""

import torch
from vllm.v1.worker.gpu_worker import Worker


class FrugalWorker(Worker):
    def determine_available_memory(self) -> int:
        """Each MLA layer would allocate 4 GB only to have it measured, and the cache's size is given."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            layer._chunked_prefill_workspace_size = 1
        self.model_runner._dummy_sampler_run = lambda *args, **kwargs: None  # It compiles top-k and top-p, in vain.
        available = super().determine_available_memory()
        self.release_memory()
        return available

    def release_memory(self) -> None:
        torch.cuda.empty_cache()
