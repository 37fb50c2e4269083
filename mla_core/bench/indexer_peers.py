"""vLLM's indexer on Hopper: DeepGEMM scores the keys, and one of vLLM's three top-k kernels selects."""

import atexit
import importlib.util
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from mla_core.bench.peers import Peers
from mla_core.formats.index_keys import WIDTH
from mla_core.runtime.checks import FP8

HEADS = (32, 64)  # All that DeepGEMM takes.
PAGED_TOKENS = 2  # The most new tokens of a request that its paged kernel takes.
COOPERATIVE_ROWS = 64  # vLLM changes its top-k kernel above this.
SCORE_BYTES = 512 << 20  # vLLM scores a prompt in chunks of this size.


def load_deep_gemm(peers: Peers, device: torch.device) -> Any | None:
    """The copy that comes with vLLM, or None, with a note. It compiles its kernels with nvcc."""
    folder = peers.find("third_party/deep_gemm")
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        reason = "it needs a Hopper GPU"
    elif folder is None:
        reason = "third_party/deep_gemm was not found; install vLLM or pass --peers"
    else:
        try:
            return sys.modules.get("deep_gemm") or _import(folder if isinstance(folder, Path) else _unpack(folder))
        except (AssertionError, ImportError, OSError, RuntimeError) as error:
            sys.modules.pop("deep_gemm", None)
            reason = f"it does not load ({error!r})"
    peers.leave_out("DeepGEMM", reason)
    return None


class Decode:
    """Paged scoring. vLLM plans it once for all layers, so that is not timed."""

    def __init__(self, deep_gemm: Any, q: torch.Tensor, weights: torch.Tensor, seen: torch.Tensor, page_size: int):
        """`seen` is `[requests, new tokens]`: how many keys each token sees."""
        self._deep_gemm, self._q, self._weights, self._seen = deep_gemm, q.unflatten(0, seen.shape), weights, seen
        self._plan = deep_gemm.get_paged_mqa_logits_metadata(seen, page_size, deep_gemm.get_num_sms())
        self._longest = int(seen.max())
        self._workspace = torch.zeros(1 << 20, dtype=torch.uint8, device=q.device)

    def score(self, cache: torch.Tensor, table: torch.Tensor) -> list[torch.Tensor]:
        operands = (self._q, None), cache[:, :, None], self._weights, self._seen, table, self._plan
        return [self._deep_gemm.fp8_fp4_paged_mqa_logits(*operands, table.shape[1] * cache.shape[1])]

    def select(self, cache: torch.Tensor, table: torch.Tensor, top_k: int) -> torch.Tensor:
        (scores,), out = self.score(cache, table), self._seen.new_empty(self._seen.numel(), top_k)
        select = torch.ops._C.cooperative_topk if len(out) <= COOPERATIVE_ROWS else torch.ops._C.persistent_topk
        select(scores, self._seen.view(-1), out, self._workspace, top_k, self._longest)
        return out


class Prefill:
    """Scoring over keys that were gathered into one buffer."""

    def __init__(
        self, deep_gemm: Any, q: torch.Tensor, weights: torch.Tensor, seen: torch.Tensor, lengths: Sequence[int]
    ):
        self._deep_gemm, self._q, self._weights, self._seen = deep_gemm, q, weights, seen.flatten()
        self._offsets = seen.new_tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        self._starts = self._offsets[:-1].repeat_interleave(seen.shape[1])
        self._ends, self._zeros, self._longest = self._starts + self._seen, torch.zeros_like(self._seen), max(lengths)
        self._keys = torch.empty(sum(lengths), WIDTH, dtype=FP8, device=q.device)
        self._scales = torch.empty(sum(lengths), 1, dtype=torch.float32, device=q.device)

    def gather(self, cache: torch.Tensor, table: torch.Tensor) -> None:
        targets = self._keys, self._scales.view(torch.uint8)
        torch.ops._C_cache_ops.cp_gather_indexer_k_quant_cache(cache, *targets, table, self._offsets)

    def score(self, cache: torch.Tensor, table: torch.Tensor) -> list[torch.Tensor]:
        """Of the keys that were gathered last, so that the product alone is timed."""
        return [scores for _, scores in self._chunks()]

    def select(self, cache: torch.Tensor, table: torch.Tensor, top_k: int) -> torch.Tensor:
        self.gather(cache, table)
        out = self._seen.new_empty(len(self._q), top_k)
        for rows, scores in self._chunks():
            bounds = self._zeros[rows], self._seen[rows]
            torch.ops._C.top_k_per_row_prefill(scores, *bounds, out[rows], len(scores), *scores.stride(), top_k)
        return out

    def _chunks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        step, keys = max(SCORE_BYTES // (4 * self._longest), 1), (self._keys, self._scales[:, 0])
        for rows in (slice(first, first + step) for first in range(0, len(self._q), step)):
            operands = (self._q[rows], None), keys, self._weights[rows], self._starts[rows], self._ends[rows]
            yield rows, self._deep_gemm.fp8_fp4_mqa_logits(*operands, max_seqlen_k=self._longest)


def _import(folder: Path) -> Any:
    """Without vLLM's own package, and set up as vLLM does it."""
    spec: Any = importlib.util.spec_from_file_location("deep_gemm", folder / "__init__.py")
    module = sys.modules["deep_gemm"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.set_pdl(True)
    return module


def _unpack(folder: zipfile.Path) -> Path:
    """It reads its headers whenever it compiles, so they stay until the process ends."""
    target = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, target)
    folder.root.extractall(target, [name for name in folder.root.namelist() if name.startswith(folder.at)])
    return Path(target, folder.at)
