"""Reads from a profiler's trace which kernels an engine launches, in its graphs and outside them."""

import gzip
import json
from collections import Counter
from pathlib import Path

ATTENTION = ("hopper_decode", "portable_decode")


def count(trace: Path) -> tuple[Counter[str], Counter[str]]:
    """Each kernel's launches in replayed graphs, and outside them."""
    replayed, eager = _kernels(trace)
    return Counter(replayed), Counter(eager)


def around_attention(trace: Path) -> Counter[tuple[str, str]]:
    """For each attention kernel of a replayed graph: the kernel before it, and the one after it."""
    names, _ = _kernels(trace)
    return Counter((names[at - 1], names[at + 1]) for at, name in enumerate(names) if name in ATTENTION)


def _kernels(trace: Path) -> tuple[list[str], list[str]]:
    """Those of replayed graphs, and the others. Under programmatic dependent launch they overlap, but end in order."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    replays = {event["args"]["correlation"] for event in events if event.get("name", "").startswith("cudaGraphLaunch")}
    replayed, eager = list[str](), list[str]()
    for kernel in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"] + e["dur"]):
        (replayed if kernel["args"]["correlation"] in replays else eager).append(kernel["name"])
    return replayed, eager
