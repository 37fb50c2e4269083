"""The conversions of `kernels.numerics` against torch's, over every FP8 code and every rounding boundary."""

import numpy
import pytest
import torch
import triton
import triton.language as tl

from mla_core.kernels.common.numerics import WIDEN_FOUR, narrow, widen
from mla_core.runtime.launch import operand

FP8 = torch.float8_e4m3fn
CODES = torch.arange(256, dtype=torch.uint8).view(FP8)


@triton.jit
def convert_kernel(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        target + index, narrow(widen(tl.load(source + index, index < count)), target.dtype.element_ty), index < count
    )


def convert(x, dtype, device):
    out = torch.empty(len(x), dtype=dtype, device=device)
    convert_kernel[(triton.cdiv(len(x), 4096),)](operand(x.to(device)), operand(out), len(x), 4096)
    return out.cpu()


def assert_identical(got, want):
    got, want = got.float(), want.float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])


def every_16_bit(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def boundaries(values):
    """Each value, each tie between neighbours, and the float32 on either side of a tie."""
    values = values.float()
    values = values[values.isfinite()].sort().values
    ties = values[:-1] / 2 + values[1:] / 2
    return torch.cat([values, ties, ties.nextafter(values[:-1]), ties.nextafter(values[1:])])


def test_every_fp8_code_widens_exactly(device):
    assert_identical(convert(CODES, torch.float32, device), CODES)


def permute_bytes(low, high, selectors):
    """Each nibble picks one of the eight bytes, and with its top bit that byte's sign in all eight bits."""
    result = 0
    for place in range(4):
        nibble = selectors >> 4 * place & 15
        byte = (low, high)[nibble >> 2 & 1] >> 8 * (nibble & 3) & 255
        result = result | (255 * (byte >> 7) if nibble & 8 else byte) << 8 * place
    return result


def multiply_halves(*words):
    first, second = (word.view(numpy.float16) for word in numpy.array(numpy.broadcast_arrays(*words), numpy.uint32))
    return (first * second).view(numpy.uint32)


PTX = {
    "mov.b32": int,
    "prmt.b32": permute_bytes,
    "shl.b32": numpy.left_shift,
    "and.b32": numpy.bitwise_and,
    "or.b32": numpy.bitwise_or,
    "add.u32": numpy.add,
    "mul.rn.f16x2": multiply_halves,
}


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_ptx_of_sm80_widens_every_code_beside_every_other():
    """The interpreter runs no PTX, so this does. Each pair of codes comes in each two of the four places."""
    pairs = torch.cartesian_prod(*[torch.arange(256, dtype=torch.uint8)] * 2)
    codes = torch.cat([pairs[:, [0, 1, 0, 1]], pairs[:, [0, 0, 1, 1]]]).contiguous()
    registers = {"$2": codes.numpy().view(numpy.uint32)[:, 0]}
    for instruction in WIDEN_FOUR.value.split(";")[1:-1]:
        opcode, target, *sources = instruction.replace(",", " ").split()
        registers[target] = PTX[opcode](*(registers[name] if name in registers else int(name, 0) for name in sources))
    got = numpy.stack([registers["$0"], registers["$1"]], 1).view(numpy.float16)
    assert_identical(torch.tensor(got), codes.view(FP8))


def test_fp8_rounds_to_nearest_even(device):
    x = boundaries(CODES)
    assert_identical(convert(x, FP8, device), x.to(FP8))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_saturates_to_fp8(dtype, device):
    x = every_16_bit(dtype)
    assert_identical(convert(x, FP8, device), x.float().clamp(-448, 448).to(FP8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_types_round_to_nearest_even(dtype, device):
    x = torch.cat([boundaries(every_16_bit(dtype)), torch.tensor([torch.inf, -torch.inf, torch.nan])])
    assert_identical(convert(x, dtype, device), x.to(dtype))
