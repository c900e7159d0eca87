import triton
import triton.language as tl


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
