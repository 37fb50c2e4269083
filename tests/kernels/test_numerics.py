"""The conversions of `kernels.common.numerics` against torch's, over every code and every rounding boundary."""

import numpy
import pytest
import torch
import triton
import triton.language as tl

from mla_core.formats.elements import EXPONENT, FP4, to_float, to_fp4
from mla_core.kernels.common.numerics import (
    WIDEN_FOUR,
    WIDEN_TO_BFLOAT16,
    narrow,
    narrow_fp4,
    widen,
    widen_exponents,
    widen_fp4,
)
from mla_core.runtime.launch import operand

FP8 = torch.float8_e4m3fn
CODES = torch.arange(256, dtype=torch.uint8).view(FP8)
FP4_VALUES = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


@triton.jit
def convert_kernel(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        target + index, narrow(widen(tl.load(source + index, index < count)), target.dtype.element_ty), index < count
    )


@triton.jit
def widen_bytes_kernel(codes, pairs, powers):
    byte = tl.arange(0, 256)[None, :]
    tl.store(pairs + tl.arange(0, 512)[None, :], widen_fp4(tl.load(codes + byte)))
    tl.store(powers + byte, widen_exponents(tl.load(codes + byte)))


@triton.jit
def narrow_fp4_kernel(source, target, PAIRS: tl.constexpr):
    tl.store(target + tl.arange(0, PAIRS)[None, :], narrow_fp4(tl.load(source + tl.arange(0, 2 * PAIRS)[None, :])))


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


def multiply_add_bfloat16(*words):
    a, b, c = torch.tensor(numpy.array(numpy.broadcast_arrays(*words), numpy.uint32)).view(torch.bfloat16).double()
    return (a * b + c).bfloat16().view(torch.uint32).numpy()


PTX = {
    "mov.b32": int,
    "prmt.b32": permute_bytes,
    "shl.b32": numpy.left_shift,
    "and.b32": numpy.bitwise_and,
    "or.b32": numpy.bitwise_or,
    "add.u32": numpy.add,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "mul.rn.f16x2": multiply_halves,
    "fma.rn.bf16x2": multiply_add_bfloat16,
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_ptx_of_sm80_widens_every_code_beside_every_other(dtype):
    """The interpreter runs no PTX, so this does. Each pair of codes comes in each two of the four places."""
    pairs = torch.cartesian_prod(*[torch.arange(256, dtype=torch.uint8)] * 2)
    codes = torch.cat([pairs[:, [0, 1, 0, 1]], pairs[:, [0, 0, 1, 1]]]).contiguous()
    registers = {"$2": codes.numpy().view(numpy.uint32)[:, 0]}
    for instruction in (WIDEN_FOUR if dtype == torch.float16 else WIDEN_TO_BFLOAT16).value.split(";")[1:-1]:
        opcode, target, *sources = instruction.replace(",", " ").split()
        registers[target] = PTX[opcode](*(registers[name] if name in registers else int(name, 0) for name in sources))
    got = numpy.stack([registers["$0"], registers["$1"]], 1)
    assert_identical(torch.tensor(got).view(dtype), codes.view(FP8))


def test_every_fp4_pair_and_exponent_widens_exactly(device):
    codes = CODES.view(torch.uint8).to(device)
    pairs, powers = (torch.empty(size, device=device) for size in (512, 256))
    widen_bytes_kernel[(1,)](codes, pairs, powers)
    for got in (pairs, to_float(codes.view(FP4)[None])[0]):
        assert_identical(got.cpu(), torch.cartesian_prod(FP4_VALUES, FP4_VALUES).flip(1).flatten())
    for got in (powers, to_float(codes.view(EXPONENT))):
        assert_identical(got.cpu(), torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan]))


def test_fp4_rounds_to_nearest_even_and_saturates(device):
    x = torch.cat([boundaries(FP4_VALUES), torch.tensor([7, -1e30, torch.inf])])
    sizes = FP4_VALUES[:8].tolist()
    nearest = [min(range(8), key=lambda code: (abs(sizes[code] - min(abs(real), 6)), code % 2)) for real in x.tolist()]
    codes = torch.tensor(nearest) + 8 * x.signbit()
    got = torch.empty(32, dtype=torch.uint8, device=device)
    narrow_fp4_kernel[(1,)](x.to(device), got, 32)
    assert got.tolist() == to_fp4(x[None]).view(torch.uint8)[0].tolist() == (codes[0::2] + 16 * codes[1::2]).tolist()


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
