"""Triton's real NVIDIA launchers over a driver that runs nothing. CPU tensors stand in for an H100's.

Run as a script, with `libcuda.c` built on the library path, it holds each op's replay to Triton's own launches.
"""

import contextlib
import ctypes
import re
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import mla_core as mla
from mla_core.runtime import devices
from mla_core.testing.offline import GPUS

STREAM, HEADS = 0x5700, 16
libcuda = ctypes.CDLL("libcuda.so.1")
encodings = ctypes.c_int.in_dll(libcuda, "encodings")


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid_block_and_shared", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


Observer = ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def install():
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: STREAM
    driver.get_device_capability = lambda _: (9, 0)
    triton.runtime.driver.set_active(driver)
    devices.describe = lambda _: GPUS["sm90"]


def parameter_sizes(ptx):
    """In bytes, as the kernel itself declares them."""
    header = ptx.split(".entry")[1].split(")")[0]
    declared = re.findall(r"\.param (?:\.align \d+ )?\.\w(\d+) [^\[,\n]*(?:\[(\d+)\])?", header)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def main():
    install()
    sizes, launches, loaded = {}, [], triton.compiler.CompiledKernel._init_handles

    guards = []

    @contextlib.contextmanager
    def guard(index):
        guards.append(index)
        yield
        guards.pop()

    def load(kernel):
        assert guards or kernel.module is not None, f"{kernel.name} is loaded onto whichever device is current"
        loaded(kernel)
        sizes[kernel.function] = parameter_sizes(kernel.asm["ptx"])

    @Observer
    def observe(config, function, parameters):
        how = (*config[0].grid_block_and_shared, config[0].stream, config[0].attribute_count)
        launches.append((function, how, [ctypes.string_at(parameters[i], n) for i, n in enumerate(sizes[function])]))

    def empty(shape, dtype, device):
        return free.pop().view(dtype)[: torch.Size(shape).numel()].view(shape)

    def launches_of(call):
        """Each call is allocated the same blocks, in the same order."""
        launches[:], free[:] = [], blocks
        call()
        return list(launches)

    triton.compiler.CompiledKernel._init_handles, torch.cuda.device = load, guard
    ctypes.c_void_p.in_dll(libcuda, "observer").value = ctypes.cast(observe, ctypes.c_void_p).value
    blocks, free = torch.empty(4, 1 << 25, dtype=torch.uint8).unbind(), []
    layers = [layer_calls(scale) for scale in (0.5, 0.25)]
    with mock.patch.object(torch, "empty", empty):
        for name in layers[0]:
            recorded, replayed = (launches_of(layer[name]) for layer in layers)
            before = encodings.value
            assert launches_of(layers[0][name]) == recorded != replayed, name
            assert encodings.value == before, f"{name} encoded a descriptor again"
            with mock.patch.object(triton.knobs.runtime.launch_enter_hook, "calls", [lambda _: None]):
                assert [launches_of(layer[name]) for layer in layers] == [recorded, replayed], name
            print(name, len(recorded))
    assert encodings.value


def layer_calls(scale):
    """Calls with one signature whatever `scale`, on new tensors."""

    def new(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype)

    spec, fp8 = mla.CacheSpec(dtype=torch.float8_e4m3fn), torch.float8_e4m3fn
    cache, builder = mla.KVCache.allocate(spec, 3, "cpu", scale), mla.MetadataBuilder(spec, HEADS, 2, 2, "cpu")
    table, lengths, starts, slots = (new(*shape, dtype=torch.int32) for shape in ((2, 3), (2,), (3,), (2,)))
    step, rotary = builder.build(table, lengths, starts, 1), mla.Rotary(new(8, 64))
    keys, q, q_rope = new(2, 576).split([512, 64], 1), new(2, HEADS, 576, dtype=fp8), new(2, HEADS, 64)
    heads, k_nope, v = new(2, HEADS, 192), *new(2, HEADS, 256).split(128, -1)
    return {
        "build": lambda: builder.build(table, lengths, starts, 1),
        "update_cache_": lambda: mla.update_cache_(cache, slots, *keys, q_rope, rotary=rotary, positions=slots),
        "decode": lambda: mla.decode(q.split([512, 64], -1), cache, step, scale=scale / 8, q_scale=scale * 2),
        "prefill": lambda: mla.prefill(heads, (k_nope, keys[1]), v, starts, starts, scale=0.1),
    }


if __name__ == "__main__":
    main()
