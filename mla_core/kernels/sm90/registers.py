"""What a wgmma loop wants of its registers, and only inline PTX can say."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def pack(halves: gl.tensor) -> gl.tensor:
    """Carries 16-bit values round a loop in whole registers. LLVM would split each pair and join it again."""
    return gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, $2;", "=r,=r,r", [halves], gl.int32, True, 2)


@gluon.jit
def unpack(packed: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], DTYPE.value, True, 2)


@gluon.jit
def pinned(integers: gl.tensor) -> gl.tensor:
    """The same values, but nothing derived from them is hoisted out of a loop, where it would hold registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [integers], gl.int32, False, 1)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    """To the last bit but one, without the tests for a subnormal that a division makes."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def decay_rows(acc: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """`acc * decay[:, None]` for 64 rows. A warp skips it if all its factors are 1, as deep in a long row they are."""
    COUNT: gl.constexpr = acc.shape[1] // 2
    factors = gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    return gl.inline_asm_elementwise(_code(COUNT), _constraints(COUNT), [acc, factors], gl.float32, False, COUNT)


@gluon.constexpr_function
def _code(count: int) -> str:
    """Operands: `count` results, as many values, as many factors. A thread's two rows begin at values 0 and 2."""
    copy = "".join(f"mov.f32 ${i}, ${count + i};" for i in range(count))
    test = f"setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
    multiply = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"{{ .reg .pred p; {copy} {test} vote.sync.any.pred p, p, -1; @!p bra.uni DONE; {multiply} DONE: }}"


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=f"] * count + ["f"] * 2 * count)
