"""Reads from a compiled kernel what the tests judge it by: its shared memory, its types and its loops."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import networkx
import triton

COPIES = "UTMALDG|LDGSTSBAR|HMUL2.BF16"  # By TMA, by cp.async, or dequantised in registers.


class Kernel(NamedTuple):
    name: str
    shared_bytes: int
    compiled_late: bool
    has_fp8_type: bool
    wgmma_loops: list[list[str]]  # The instructions of each.
    loader_loops: list[list[str]]
    unused_barriers: int
    sum_layouts: set[str]  # Of the float32 matrices that it reduces.


def read(kernel, is_late, with_loops):
    graph = control_flow(kernel) if with_loops else networkx.DiGraph()
    # The loader's loop over tiles is the one that both copies and waits for a barrier.
    loops = [list(innermost_loops(graph, *marks)) for marks in (["GMMA"], [COPIES, "PHASECHK"])]
    ir = kernel.asm["ttgir"]
    sums = set(re.findall(r"\}\) : \(tensor<\d+x\d+xf32, (#\w+)>\) ->", ir))
    return Kernel(kernel.name, kernel.metadata.shared, is_late, "f8E" in ir, *loops, unused_barriers(ir), sums)


def count(loops, pattern):
    return sum(bool(re.search(pattern, text)) for loop in loops for text in loop)


def unused_barriers(ir):
    """How many rings of barriers are allocated, but not passed to the partitions, which all get the same arguments."""
    passed = "".join(re.findall(r"partition0\(.*", ir))
    return len(re.findall(r"local_alloc .*xi64", ir)) - len(re.findall(r"memdesc<[\dx]+xi64", passed))


def control_flow(kernel):
    """A node for each machine instruction, by address."""
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(kernel.asm["cubin"])
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)
    graph = networkx.DiGraph()
    for at, predicate, opcode, rest in re.findall(r"/\*([0-9a-f]+)\*/\s+(@\S+ )?(\w+)(.*?);", listing):
        graph.add_node(address := int(at, 16), text=opcode + rest)
        if opcode == "BRA":
            graph.add_edge(address, int(rest.split()[-1], 16))
        is_conditional = predicate or (opcode == "BRA" and "," in rest)
        if is_conditional or opcode not in ("BRA", "BRX", "EXIT", "RET"):
            graph.add_edge(address, address + 16)
    return graph


def innermost_loops(graph, *patterns):
    """Those that have an instruction of each pattern.

    Without the instructions through which it is entered, a loop falls apart into the loops inside it.
    """
    for loop in networkx.strongly_connected_components(graph):
        texts = [graph.nodes[address].get("text", "") for address in loop]
        if len(loop) > 1 and all(count([texts], pattern) for pattern in patterns):
            entries = {address for address in loop if set(graph.pred[address]) - loop} or {min(loop)}
            yield from list(innermost_loops(graph.subgraph(loop - entries).copy(), *patterns)) or [texts]
