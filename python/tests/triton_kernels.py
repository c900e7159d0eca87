import sys

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def scale(source, target, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) * factor, at < count)


@triton.jit
def rotate_pair(first, second, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(first + at, at < count), tl.load(second + at, at < count)
    tl.store(first + at, a - b, at < count)
    tl.store(second + at, a + b, at < count)


@triton.jit
def sum_with_atomics(total):
    tl.atomic_add(total, tl.program_id(0))


@triton.jit
def scale_if(source, target, copy, flag, factor):
    value = tl.load(source) * factor.to(tl.float32)
    if flag:
        tl.store(target, value)
    if copy is not None:
        tl.store(copy, value)


@triton.jit
def fill_after_early_return(flags, other, target, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    if block > 0:
        if tl.load(flags + block) == 0:
            return
        target += block * BLOCK
    if block > 1:
        if tl.load(flags) == 0:
            return
        other += 1
    tl.store(target + tl.arange(0, BLOCK), tl.load(other) + 1)


@triton.jit
def swap_in_for(source, front, back, turns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for _ in range(turns):
        tl.store(front + at, tl.load(source + at) + tl.load(back + at))
        tl.debug_barrier()
        front, back = back, front
        source += 1


@triton.jit
def rotate_in_while(source, first, second, third, turns):
    while turns > 0:
        first, second, third = second, third, first
        source += 1
        turns -= 1
    tl.store(first, tl.load(source))


@triton.jit
def choose_in_if(source, left, right, flag):
    if flag:
        target, source = left, source + 1
    else:
        target, source = right, source + 2
    tl.store(target, tl.load(source))


@triton.jit
def choose_with_where(source, left, right):
    at = tl.arange(0, 8)
    tl.store(tl.where(at < 4, left + at, right + at), tl.load(source + at))


@triton.jit
def _exchanged(first, second):
    return second + 1, first + 1


@triton.jit
def _put(target, value):
    tl.store(target, value)


@triton.jit
def copy_through_helpers(source, target):
    a, b = _exchanged(source, target)
    c, d = _exchanged(a, b)
    _put(d, tl.load(c))


@triton.jit
def _count(total):
    tl.atomic_add(total, 1)


helpers = sys.modules[__name__]


@triton.jit
def count_through_module(source, total):
    if tl.load(source) > 0:
        helpers._count(total)


@triton.jit
def _tiles(base, SIDE: tl.constexpr, ROWS: tl.constexpr):
    return tl.make_tensor_descriptor(base, [SIDE, SIDE], [SIDE, 1], [ROWS, SIDE])


@triton.jit
def through_descriptors(source, target, HOW: tl.constexpr, SIDE: tl.constexpr):
    if HOW == "scatter":
        rows = tl.arange(0, SIDE)
        _tiles(target, SIDE, 1).scatter(_tiles(source, SIDE, 1).gather(rows, 0), rows, 0)
    elif HOW == "add":
        _tiles(target, SIDE, SIDE).atomic_add([0, 0], _tiles(source, SIDE, SIDE).load([0, 0]))
    else:
        _tiles(target, SIDE, SIDE).store([0, 0], _tiles(source, SIDE, SIDE).load([0, 0]))


@triton.jit
def copy_with_block_pointers(source, target, count):
    reading = tl.make_block_ptr(source, [count], [1], [0], [8], [0])
    writing = tl.make_block_ptr(target, [count], [1], [0], [8], [0])
    for _ in range(0, count, 8):
        tl.store(writing, tl.load(reading))
        reading, writing = tl.advance(reading, [8]), tl.advance(writing, [8])


@triton.jit
def multiply(left, right, product, depth, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)
    left += at[:, None] * depth + at[None, :]
    right += at[:, None] * SIDE + at[None, :]
    total = tl.zeros([SIDE, SIDE], tl.float32)
    for _ in range(0, depth, SIDE):
        total += tl.dot(tl.load(left), tl.load(right))
        left += SIDE
        right += SIDE * SIDE
    tl.store(product + at[:, None] * SIDE + at[None, :], libdevice.tanh(total))


@triton.jit
def follow_address(addresses, target):
    tl.store(target, tl.load(tl.load(addresses).to(target.dtype)))


@triton.jit
def _address_of(pointer):
    return pointer.to(tl.int64)


@triton.jit
def keep_address(source, addresses):
    tl.store(addresses, _address_of(source))


@triton.jit
def copy_from_annotated(source: tl.pointer_type(tl.float32), target):
    tl.store(target, tl.load(source))


@triton.jit
def with_assembly(source, target, TEXT: tl.constexpr, IS_PURE: tl.constexpr):
    tl.store(target, tl.inline_asm_elementwise(TEXT, "=r,r", [tl.load(source)], tl.float32, IS_PURE, 1))


@triton.jit
def pointer_into_assembly(source, target):
    tl.inline_asm_elementwise(
        "mov.b32 $0, 0;", "=r,l,l", [target, target + tl.load(source).to(tl.int32)], tl.int32, True, 1
    )


@triton.jit
def does_not_compile(source, target):
    tl.static_assert(False)


@triton.jit
def copy_either_way(first, FORWARD: tl.constexpr, second, unused, count):
    at = tl.arange(0, 1024)
    if FORWARD:
        tl.store(second + at, tl.load(first + at, at < count), at < count)
    else:
        tl.store(first + at, tl.load(second + at, at < count), at < count)


def tuned_scale():
    """A new one each time, which has yet to choose."""
    return triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 512)], key=["count"])(scale)
