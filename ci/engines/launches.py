"""Reads from a profiler's trace which kernels an engine's graphs launch around attention."""

import gzip
import json
from collections import Counter
from pathlib import Path

ATTENTION = ("hopper_decode", "portable_decode")


def around_attention(trace: Path) -> Counter[tuple[str, str]]:
    """For each attention kernel of a replayed graph: the kernel before it, and the one after it."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    replays = {event["args"]["correlation"] for event in events if event.get("name", "").startswith("cudaGraphLaunch")}
    kernels = [event for event in events if event.get("cat") == "kernel" and event["args"]["correlation"] in replays]
    # Under programmatic dependent launch, neighbours overlap. They still end in order.
    names = [event["name"] for event in sorted(kernels, key=lambda event: event["ts"] + event["dur"])]
    return Counter((names[at - 1], names[at + 1]) for at, name in enumerate(names) if name in ATTENTION)
