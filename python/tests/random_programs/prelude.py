"""What a program can call."""

import contextlib
import copy  # noqa: F401
import ctypes
import io
import threading
import types

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint  # noqa: F401

import remat

reads = []


def contents(value):
    """A copy that compares bit for bit. Making it takes no pointer to the tensor."""
    if isinstance(value, torch.Tensor):
        data = bytearray(value.numel() * value.element_size())
        if data:
            torch.frombuffer(data, dtype=value.dtype).view(value.shape).copy_(value.detach())
        if data and value.is_cpu and value.dtype == torch.bfloat16:
            # Which NaN a CPU's cast gives depends on the element's place, and the loop that stands for a chain has one.
            halves = numpy.frombuffer(data, numpy.uint16)
            halves[halves & 0x7FFF > 0x7F80] = 0x7FC0
        gradient = contents(value.grad) if value.is_leaf else None
        return value.dtype, tuple(value.shape), value.stride(), value.storage_offset(), bytes(data), gradient
    if isinstance(value, numpy.ndarray):
        return value.tobytes()
    if isinstance(value, Pointer):
        return contents(value.array)
    if isinstance(value, nn.Module):
        return [contents(each) for each in (*value.parameters(), *value.buffers())]
    if isinstance(value, torch.optim.Optimizer):
        return [[contents(each) for each in state.values()] for state in value.state.values()]
    return repr(value)  # NaN equals itself this way


def read(value):
    reads.append(contents(value))


@contextlib.contextmanager
def reading_errors():
    """An error that plain PyTorch raises must come under a budget too."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        reads.append(type(error).__name__)


def refill(array, seed):
    array[...] = numpy.sin(numpy.arange(seed, seed + array.size, dtype=numpy.float32)).reshape(array.shape)
    return array


def numpy_buffer(rows, columns, seed):
    """It is aligned, since the bits of a matrix product depend on that."""
    count = rows * columns
    roomy = numpy.empty(count + 64, numpy.float32)
    start = -roomy.ctypes.data % 256 // 4
    return refill(roomy[start : start + count].reshape(rows, columns), seed)


class Pointer:
    """The address of a contiguous float32 tensor. `array` reads and writes there, and knows nothing of the tensor."""

    def __init__(self, tensor):
        self.owner = tensor.detach()
        address, count = tensor.data_ptr(), tensor.numel()
        if tensor.is_cuda:
            interface = {"shape": (count,), "typestr": "<f4", "data": (address, False), "version": 2}
            self.array = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
        else:
            self.array = numpy.frombuffer((ctypes.c_float * count).from_address(address), numpy.float32)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def load_state(module, state):
    try:
        module.load_state_dict(state)
    except RuntimeError as error:  # It keeps only the words of whatever a copy raised.
        if "remat, on" not in str(error):
            raise
        raise remat.OutOfMemory(*error.args) from None


def in_threads(*functions):
    results, errors = [None] * len(functions), []
    start = threading.Barrier(len(functions))

    def work(index):
        start.wait()
        try:
            results[index] = functions[index]()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=[index]) for index in range(len(functions))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise min(errors, key=lambda error: isinstance(error, remat.OutOfMemory))
    return results


def attention(queries, keys, values):
    return F.scaled_dot_product_attention(queries[None, None], keys[None, None], values[None, None])[0, 0]


def gradient_of(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def _blend(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x * 2).sin() + y


def _sine_and_sum(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sin(), x.sum(-1)


def _negate_by_pointer(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    result = torch.empty_like(x)
    source, target = Pointer(x), Pointer(result)
    target.array[:] = source.array
    target.array *= -1
    return result


def _op_and_its_twin(function):
    """Programs allow only the twin to be recomputed, since that cannot be taken back."""
    names = (f"random_programs::{prefix}{function.__name__[1:]}" for prefix in ("", "pure_"))
    return [torch.library.custom_op(name, function, mutates_args=()) for name in names]


blend, pure_blend = _op_and_its_twin(_blend)
sine_and_sum, pure_sine_and_sum = _op_and_its_twin(_sine_and_sum)
negate_by_pointer, pure_negate_by_pointer = _op_and_its_twin(_negate_by_pointer)
negate_by_pointer.register_autograd(lambda _, gradient: negate_by_pointer(gradient))


@torch.library.custom_op("random_programs::allocate_between_pointers", mutates_args=())
def allocate_between_pointers(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    source = Pointer(x)
    result = x.cos() * 2
    Pointer(result).array += source.array
    return result


@torch.library.custom_op("random_programs::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("random_programs::decay_", mutates_args=["x"])
def decay_(x: torch.Tensor, y: torch.Tensor) -> None:
    x.mul_(0.5).add_(y.cos())


@torch.library.custom_op("random_programs::halve_by_pointer_", mutates_args=["x"])
def halve_by_pointer_(x: torch.Tensor) -> torch.Tensor:
    before = x.sum(-1)
    Pointer(x).array *= 0.5
    return before


class Negate(nn.Module):
    def forward(self, x):
        return negate_by_pointer(x)


class Gate(nn.Linear):
    def forward(self, x):
        return x + F.silu(super().forward(x)) * x


class SelfAttention(nn.Linear):
    def forward(self, x):
        return (super().forward(x) @ x.T).softmax(-1) @ x


class RowConvolution(nn.Conv1d):
    def forward(self, x):
        return super().forward(x[:, None])[:, 0]
