"""C++ that reads a tensor outside any op finds its bytes, wherever they are."""

import copy
import io
import signal

import pytest
import torch
from support import check_same_bits, mlp, on_the_host, run_python
from torch.nn import functional

# This one passes remat's hook by.
unwrapped_tolist = torch._C.TensorBase.tolist


def pool_with_no_gradient(device):
    return functional.max_pool1d(torch.randn(4, 8, 4096, device=device) * 2, 3)


def ctc_with_lengths_from_a_table(device):
    table = torch.full((100, 8), 5) + 1
    scores, targets = torch.randn(20, 8, 6, device=device).log_softmax(2), torch.randint(1, 6, (8, 6), device=device)
    return functional.ctc_loss(scores, targets, table[1] + 14, table[0])


def restore_a_generator(device):
    generator = torch.Generator(device).manual_seed(3)
    state = generator.get_state() + 0
    first = torch.rand(99, generator=generator, device=device)
    generator.set_state(state)
    return first, torch.rand(99, generator=generator, device=device), copy.copy(generator).get_state()


def transpose_a_nested_tensor(device):
    rows = [torch.randn(count % 5 + 1, 16, device=device) for count in range(40)]
    return torch.nested.nested_tensor(rows).transpose(1, 2).contiguous().unbind()


def save_a_scripted_module(device):
    model = mlp(device).eval()
    model.table = torch.arange(4096.0, device=device).sin()
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return loaded.table, loaded.state_dict()


def save_in_the_old_format(device, file):
    torch.save(torch.randn(100_000, device=device).sin(), file, _use_new_zipfile_serialization=False)
    return torch.load(file, weights_only=False)


READERS = [
    pool_with_no_gradient,
    ctc_with_lengths_from_a_table,
    restore_a_generator,
    transpose_a_nested_tensor,
    lambda device: torch.choose_qparams_optimized(torch.randn(4000, device=device).cpu(), 4000, 200, 0.16, 8),
    lambda device: unwrapped_tolist(torch.randn(4000, device=device)),
]

HAS_TORCHSCRIPT = hasattr(torch.jit, "save")  # The newest PyTorch has dropped it.
READERS += [save_a_scripted_module] * HAS_TORCHSCRIPT


@pytest.mark.parametrize("read", READERS)
def test_reading_what_is_evicted(device, read):
    check_same_bits(lambda: read(device), device)


def test_a_system_call_gets_the_bytes_too(device, tmp_path):
    check_same_bits(lambda: save_in_the_old_format(device, tmp_path / "old"), device)


def test_reading_what_waits_on_the_host(device):
    def program():
        model = mlp(device, width=256, depth=24)
        if HAS_TORCHSCRIPT:
            torch.jit.save(torch.jit.script(model), io.BytesIO())
        rows = [unwrapped_tolist(each[0].weight[7]) for each in model]
        return rows, model(torch.ones(256, device=device)).detach()

    on_the_host(program, device)


@pytest.mark.parametrize("first", ["faulthandler.enable(); budget()", "budget(); faulthandler.enable()"])
def test_a_real_fault_still_ends_the_process(tmp_path, first):
    source = f"""
        import ctypes, faulthandler, mmap, torch, remat
        budget = lambda: remat.set_budget("8MiB", device="cpu")
        {first}
        print(torch._C.TensorBase.tolist(torch.ones(99))[0], flush=True)
        page = mmap.mmap(-1, 4096)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 4096, 0)
        page[0]
    """
    finished = run_python(tmp_path, source)
    assert (finished.stdout, finished.returncode) == ("1.0\n", -signal.SIGSEGV)
    assert finished.stderr.count("Fatal Python error") == 1


EXTENSION = """
    #include <torch/csrc/autograd/python_variable.h>
    #include <torch/custom_class.h>
    #include <torch/library.h>
    // A GPU's address cannot be read here, but one with nothing behind it can be told.
    int64_t first(const at::Tensor& x) {
      const auto* bytes = x.const_data_ptr<float>();
      return x.is_cpu() ? *bytes : reinterpret_cast<uintptr_t>(bytes) >> 60 ? -1 : 7;
    }
    struct Reader {};
    struct Keeper : torch::CustomClassHolder {
      explicit Keeper(const at::Tensor& x) : kept(first(x)) {}
      int64_t kept;
    };
    TORCH_LIBRARY(reading, library) {
      library.def("first", first);
      library.class_<Keeper>("Keeper").def(torch::init<at::Tensor>()).def_readonly("kept", &Keeper::kept)
          .def("first", [](const c10::intrusive_ptr<Keeper>&, const at::Tensor& x) { return first(x); });
    }
    PYBIND11_MODULE(reading, module) {
      module.def("first", first);
      module.def_submodule("inner").def("first", first);
      py::class_<Reader>(module, "Reader").def(py::init<>()).def_static("alone", first)
          .def("first", [](Reader&, const at::Tensor& x) { return first(x); });
    }
"""


def test_an_extensions_functions_methods_and_ops(device, tmp_path):
    source = f"""
        import torch, remat
        from torch.utils.cpp_extension import load_inline
        extension = load_inline(
            "reading", {EXTENSION!r}, build_directory=".", no_implicit_headers=True, extra_cflags=["-O0"])
        import sys; sys.modules["reading"] = extension
        bound_early = extension.first
        Keeper = torch.classes.reading.Keeper
        stranger = torch.ones(1)
        remat.set_budget("256MiB", device="{device}")
        for read in (torch.ops.reading.first, extension.first, bound_early, extension.inner.first,
                     extension.Reader().first, extension.Reader.alone, lambda x: Keeper(x).kept,
                     Keeper(stranger).first):
            x = torch.full([5000], 3.0, device="{device}") + 4
            remat._C.evict_all("{device}")
            print(remat._C.is_evicted(x), read(x), "tensors whose raw pointer was taken" in remat.stats().unevictable)
    """
    finished = run_python(tmp_path, source, cwd=tmp_path)
    assert finished.stdout.splitlines() == ["True 7 False"] + ["True 7 True"] * 7, finished.stderr
