"""vLLM workers that make one GPU do for several."""

from typing import Any

import torch
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.platforms import current_platform
from vllm.v1.attention.ops import dcp
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu_worker import Worker


class FrugalWorker(Worker):
    """Holds no more memory than it uses, so that several can share a GPU, and starts sooner."""

    def init_device(self) -> None:
        topk_topp_triton._supported_device = lambda: False  # torch does the same, with no minute of compilation.
        super().init_device()

    def determine_available_memory(self) -> int:
        """Each MLA layer would allocate 4 GB only to have it measured, and the cache's size is given."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            layer._chunked_prefill_workspace_size = 1
        self.model_runner._dummy_sampler_run = lambda *args, **kwargs: None  # It compiles the penalties, in vain.
        available = super().determine_available_memory()
        torch.cuda.empty_cache()
        return available


class SharingWorker(Worker):
    """One of several ranks on the first GPU. NCCL refuses that, so they talk through the host, and without graphs."""

    def init_device(self) -> None:
        self.local_rank = 0
        talk_through_the_host()
        super().init_device()


class FrugalSharingWorker(FrugalWorker, SharingWorker):
    pass


def talk_through_the_host() -> None:
    platform: Any = current_platform
    platform.dist_backend = "gloo"
    platform.get_device_communicator_cls = lambda: f"{__name__}.HostCommunicator"
    dcp.get_direct_dcp_q_gather_workspace = dcp.get_direct_dcp_kv_gather_workspace = lambda *args: None
    dcp.MLADCPManager.kv_gather = lambda self, gathered, local: gathered.copy_(self.group.all_gather(local, dim=0))


class HostCommunicator(DeviceCommunicatorBase):
    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        mine = input_.contiguous().view(torch.uint8).cpu()
        parts = [torch.empty_like(mine) for _ in range(self.world_size)]
        torch.distributed.all_gather(parts, mine, group=self.cpu_group)
        return torch.cat(parts, dim).to(input_.device).view(input_.dtype)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return self.all_gather(input_[None], 0).sum(0)

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self.all_reduce(input_).chunk(self.world_size, dim)[self.rank_in_group].contiguous()
