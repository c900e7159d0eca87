"""Keeps cuBLAS's workspaces and CUDA graphs out of the arena, and tells programs how much of it is free."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from remat import _C


def make_cublas_workspaces(device: str) -> None:
    """cuBLAS takes these once for each thread and keeps them. Made later, they would split the arena."""
    with torch.inference_mode(False), torch.enable_grad():
        square = torch.ones(64, 64, device=device, requires_grad=True)

        def multiply(_gradient: torch.Tensor | None = None) -> torch.Tensor:
            return torch.addmm(square[0], square, square) @ square

        product = multiply()
        product.register_hook(multiply)
        product.sin().sum().backward()  # cuBLAS warns if it is the first to use the GPU on autograd's thread


def _has_budget() -> bool:
    return torch.cuda.is_initialized() and _C.has_budget(f"cuda:{torch.cuda.current_device()}")


def _refusing_under_a_budget(begin_capture: Callable[..., Any]) -> Callable[..., Any]:
    """The allocator refuses too, but by then PyTorch has switched the stream and the generator to capture."""

    @functools.wraps(begin_capture)
    def method(*args: Any, **kwargs: Any) -> Any:
        if _has_budget():
            raise RuntimeError(
                "remat: CUDA graphs cannot be captured under a budget, since tensors move. Leave out "
                'mode="reduce-overhead" or torch.cuda.graph, or call remat.clear_budget() first.'
            )
        return begin_capture(*args, **kwargs)

    return method


def _count_the_budget_as_free() -> None:
    """A budget is claimed at once, so the driver calls all of it used. The allocator knows better."""
    ask_driver = torch.cuda.mem_get_info

    @functools.wraps(ask_driver)
    def mem_get_info(device: Any = None) -> Any:
        of_card = ask_driver(device)
        index = torch.cuda._get_device_index(device, optional=True)
        return torch.accelerator.get_memory_info(index) if _C.has_budget(f"cuda:{index}") else of_card

    torch.cuda.mem_get_info = torch.cuda.memory.mem_get_info = mem_get_info


def install() -> None:
    _count_the_budget_as_free()
    torch.cuda.graph.__enter__ = _refusing_under_a_budget(torch.cuda.graph.__enter__)
    torch.cuda.CUDAGraph.capture_begin = _refusing_under_a_budget(torch.cuda.CUDAGraph.capture_begin)

    # Lightning frees the workspaces before each fit, and the next product would take new ones.
    clear_workspaces = torch._C._cuda_clearCublasWorkspaces
    torch._C._cuda_clearCublasWorkspaces = lambda: None if _has_budget() else clear_workspaces()
