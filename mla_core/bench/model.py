"""Races one model's decode step against the kernel that each engine would use for it by default.

The defaults are those of vLLM 0.36 and SGLang 1.0. Both sides are the contestants of the other suites.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from mla_core.bench import decoders, deepseek_v4, sparse
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import DTYPE_NAMES, Case, stored_as
from mla_core.runtime.devices import Device

SUITE = "model"
USUAL_WIDTHS = (512, 64)
FA3_WIDTHS = (USUAL_WIDTHS, (256, 64))
VLLMS_BUILD = "Timed in vLLM's build."
MIXED_BELOW_HEADS = 32  # With fewer, vLLM gives FlashMLA's sparse decode all tokens as one request.


class Race(NamedTuple):
    """A model's step on one rank, as the plugins of `engines` would run it."""

    title: str
    engines: Sequence[str]
    case: Case
    share_prefixes: bool
    top_k: int | None  # None for dense attention.
    layer: deepseek_v4.Layer | None = None  # Of a model with compressed caches.


class Default(NamedTuple):
    """What an engine runs without the plugin."""

    backend: str
    column: str = ""  # The contestant that is its kernel, if there is one,
    among: Callable[[Any, Peers], list[Contestant]] | None = None  # and what makes it from a batch.
    obstacle: str = "the benchmark has no such peer"
    dtype: torch.dtype | None = None  # Of the cache that the kernel reads, if that is not the stored one.
    remark: str = ""


def cell(race: Race, gpu: Device, options: Options) -> Cell:
    case, spec = race.case, race.case.spec
    table = f"{race.title}, {stored_as(spec)} cache"
    table += f", {spec.layout}/{spec.page_size}" * (spec != case.standard.spec)
    table += f", {DTYPE_NAMES[case.query_dtype]} query" * spec.is_fp8
    labels, prepare = {"shape": str(case.shape), "traffic": case.traffic.name}, partial(_prepare, race, gpu, options)
    if race.layer:
        return Cell(table, labels | {"compressed entries": str(race.layer)}, prepare)
    table += f", top {race.top_k}" if race.top_k else f", sharing {'on' if race.share_prefixes else 'off'}"
    plain = Cell(table, labels, prepare)
    if race.top_k:
        return plain._replace(flops=sparse.flops(case, race.top_k))
    # The rates would count shared keys again.
    return plain if case.traffic.forks else plain._replace(bytes=case.bytes, flops=case.flops)


def default(engine: str, race: Race, gpu: Device) -> Default:
    if race.layer:
        return _compressed(race.layer)
    if engine == "vLLM":
        return _vllm_sparse(race.case, gpu) if race.top_k else _vllm_dense(race.case, gpu)
    if engine == "SGLang":
        return _sglang_sparse(race.case) if race.top_k else _sglang_dense(race.case, gpu)
    return Default("backend")


def _compressed(layer: deepseek_v4.Layer) -> Default:
    """The plugins take these models only on Hopper. V4.1's ratios are 1 and 2."""
    if layer.ratio <= 2:
        return Default("layer for DeepSeek-V4.1")
    return Default("layer for DeepSeek-V4", "flashmla", deepseek_v4.flashmla_peers, remark=VLLMS_BUILD)


def _vllm_dense(case: Case, gpu: Device) -> Default:
    if not gpu.is_nvidia or gpu.arch.startswith("sm10"):
        return Default(f"backend on {gpu.name}")
    if gpu.arch != "sm90":
        if case.spec.is_fp8 and int(gpu.arch[2:]) < 89:
            return Default("TRITON_MLA", obstacle="it takes an FP8 cache only from SM89 on")
        return _only(FA3_WIDTHS, case, Default("TRITON_MLA", "triton-mla", decoders.triton_mla))
    if case.spec.is_fp8:
        flashmla = Default("FLASHMLA", "flashmla", decoders.hopper_peers, remark="It rounds the query to FP8.")
        return _only([USUAL_WIDTHS], case, flashmla)
    return _only(FA3_WIDTHS, case, Default("FLASH_ATTN_MLA", "fa3", decoders.fa3_peers))


def _vllm_sparse(case: Case, gpu: Device) -> Default:
    if gpu.arch != "sm90":
        return Default(f"sparse backend on {gpu.name}")
    if not case.spec.is_fp8:
        return _only([USUAL_WIDTHS], case, Default("FLASH_ATTN_MLA_SPARSE", "fa3", sparse.fa3_peers))
    column = "flashmla-mixed" if case.shape.heads < MIXED_BELOW_HEADS else "flashmla"
    return _only([USUAL_WIDTHS], case, Default("FLASHMLA_SPARSE", column, sparse.flashmla_peers))


def _sglang_dense(case: Case, gpu: Device) -> Default:
    if gpu.arch != "sm90":
        return Default(f"backend on {gpu.name}")
    remark = "Timed in vLLM's build and on pages of 64; SGLang has its own build, and pages of 1 by default."
    fa3 = Default("fa3", "fa3-auto", decoders.fa3_peers, remark=remark)
    if case.spec.is_fp8:
        remark += " It reads a 16-bit copy of the cache, which SGLang makes in every layer; the copying is not timed."
        fa3 = fa3._replace(dtype=torch.float16 if case.query_dtype == torch.float16 else torch.bfloat16, remark=remark)
    return _only(FA3_WIDTHS, case, fa3)


def _sglang_sparse(case: Case) -> Default:
    """The plugin takes sparse models only on Hopper, and at the usual widths."""
    if case.spec.is_fp8:
        return Default("flashmla_kv", "flashmla", sparse.flashmla_peers, remark=VLLMS_BUILD)
    return Default("fa3", "fa3", sparse.fa3_peers, remark=VLLMS_BUILD)


def _only(widths: Sequence[tuple[int, int]], case: Case, chosen: Default) -> Default:
    if (case.spec.latent_dim, case.spec.rope_dim) in widths:
        return chosen
    taken = " or ".join(f"{latent} + {rope}" for latent, rope in widths)
    own = f"{case.spec.latent_dim} + {case.spec.rope_dim}"
    return Default(chosen.backend, obstacle=f"as a peer it takes keys of {taken}, and the model's are {own}")


def _prepare(race: Race, gpu: Device, options: Options) -> list[Contestant]:
    if race.layer:
        both = deepseek_v4.Batch(race.layer, race.case.shape, len(race.case.traffic.lengths), options.device)
        return [*_peers(race, gpu, options.peers, lambda _: both), deepseek_v4.ours(both)]
    batches: dict[Case, Any] = {}

    def batch(case: Case) -> Any:
        if case not in batches:
            place = (case, options.device, options.pool_tokens)
            batches[case] = sparse.SparseBatch(*place, race.top_k) if race.top_k else Batch(*place)
        return batches[case]

    own = batch(race.case)
    ours = sparse.ours(own) if race.top_k else decoders.ours(own, share_prefixes=race.share_prefixes)
    return [*_peers(race, gpu, options.peers, batch), ours]


def _peers(race: Race, gpu: Device, peers: Peers, batch: Callable[[Case], Any]) -> Iterator[Contestant]:
    for engine in race.engines:
        chosen, case = default(engine, race, gpu), race.case.standard
        title = f"{engine}'s default {chosen.backend}"
        if chosen.among is None:
            peers.leave_out(title, chosen.obstacle)
            continue
        if chosen.dtype:
            case = replace(case, spec=replace(case.spec, dtype=chosen.dtype), query_dtype=chosen.dtype)
        found = [peer for peer in chosen.among(batch(case), peers) if peer.name == chosen.column]
        if not found:
            peers.leave_out(title, "its kernel is left out, as said above")
        for peer in found:
            name, cache = f"{peer.name} ({engine})", DTYPE_NAMES[race.case.spec.dtype]
            peers.note(f"Over the {cache} cache, {name} is the kernel of {title}. {chosen.remark}".strip())
            yield peer._replace(name=name, detail=title)
