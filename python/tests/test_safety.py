"""Whatever gets at a tensor's bytes finds the right ones, and nothing is recomputed from bytes that it has changed."""

import copy
import ctypes
import pickle
import threading

import numpy
import pytest
import torch
from support import assert_identical, check_same_bits, mlp, stressed, train
from torch.utils.data import DataLoader, TensorDataset

import remat


def evicted_tensor(device):
    tensor = torch.arange(3000.0, device=device).sin()
    assert not remat._C.has_budget(device) or remat._C.is_evicted(tensor)
    return tensor


READERS = {
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.cpu().numpy().tolist(),
    "asarray": lambda x: numpy.asarray(x.cpu()).tolist(),
    "item": lambda x: x[17].item(),
    "repr": repr,
    "dlpack": torch.from_dlpack,
    "dlpack capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "storage": lambda x: x.untyped_storage().tolist()[:99],
    "lazy clone": lambda x: torch._lazy_clone(x).add_(1) + x,
    "sparse": lambda x: torch.sparse_coo_tensor(torch.arange(3000, device=x.device)[None], x).coalesce().to_dense(),
    "nested": lambda x: torch.nested.as_nested_tensor([x[:5], x[5:]], layout=torch.jagged).sin().values(),
    "split at indices": lambda x: x.tensor_split(torch.arange(1, 700) * 4),
    "shared memory": lambda x: x.share_memory_(),
    "after a pointer from C++": lambda x: torch._C.TensorBase.data_ptr(x) and torch._C.TensorBase.tolist(x),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS.keys())
def test_reading_an_evicted_tensor(device, read):
    check_same_bits(lambda: read(evicted_tensor(device)), device)


@pytest.mark.parametrize("pointer_of", [lambda x: x.data_ptr(), torch._C.TensorBase.data_ptr], ids=["python", "c++"])
def test_a_write_through_a_raw_pointer(pointer_of):
    def program():
        x = evicted_tensor("cpu")
        before = x * 2
        pointer = pointer_of(x)
        between = x * 3
        ctypes.memset(pointer, 0, 400)
        assert pointer_of(x) == pointer
        return before, between, x * 4

    check_same_bits(program, "cpu")


def test_a_write_through_dlpack(device):
    def program():
        x = evicted_tensor(device)
        before = x * 2
        alias = torch.from_dlpack(x)
        between = x * 3
        alias.zero_()
        return before, between, x + 1

    check_same_bits(program, device)


@pytest.mark.parametrize("count", [10, 10_000])
def test_numpy_reuses_the_buffer_of_a_batch(count):
    def program():
        buffer = numpy.ones(count, numpy.float32)
        result = torch.from_numpy(buffer).repeat(100).exp()
        buffer[:] = 5
        return result

    check_same_bits(program, "cpu")


def test_weights_are_written_through_numpy():
    def program():
        model = mlp("cpu")
        results = []
        for _ in range(2):
            results.append(model(torch.randn(32, 64)))
            model[0][0].weight.detach().numpy()[:] += 1
        return results

    check_same_bits(program, "cpu")


def test_a_storage_is_freed_and_filled_again_as_fsdp_does(device):
    def program():
        x = evicted_tensor(device)
        storage, result = x.untyped_storage(), x.cos().exp()
        storage.resize_(0)
        storage.resize_(12_000)
        return result, x.fill_(3)

    check_same_bits(program, device)


def test_a_custom_op_that_hides_a_write(device):
    @torch.library.custom_op(f"remat_tests::hide_{device[:3]}", mutates_args=())
    def hide(x: torch.Tensor) -> torch.Tensor:
        torch.from_dlpack(x).add_(1)
        return x * 2

    def program():
        x = evicted_tensor(device)
        before = x.exp()
        return before, hide(x), x.exp()

    check_same_bits(program, device)


def test_the_statistics_say_what_cannot_be_evicted(device):
    with remat.budget("1GiB", device=device):
        before = remat.stats().unevictable.get("tensors whose raw pointer was taken", 0)
        x = torch.ones(1 << 18, device=device)
        x.data_ptr()
        y = x + 1
        reasons = remat.stats().unevictable
        assert reasons["tensors whose raw pointer was taken"] - before == x.nbytes
        assert reasons["results computed from memory that remat cannot watch"] == y.nbytes
        assert sum(reasons.values()) == remat.stats().unevictable_bytes


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(device, start):
    def program():
        data = TensorDataset(torch.randn(64, 64).tanh(), torch.randn(64, 64))
        model = mlp(device)
        loader = DataLoader(
            data, 16, shuffle=True, num_workers=2, multiprocessing_context=start, pin_memory=device != "cpu"
        )
        batches = iter(loader)

        def loss():
            x, y = (part.to(device, non_blocking=True) for part in next(batches))
            return (model(x) - y).square().mean()

        return train(model, loss, steps=4)

    check_same_bits(program, device)


def test_threads_train_side_by_side(device):
    def program():
        models = [mlp(device).eval() for _ in range(3)]
        x = torch.randn(32, 64, device=device)
        results = {}

        def work(model):
            results[model] = train(model, lambda: model(x).square().mean(), steps=10)

        threads = [threading.Thread(target=work, args=[model]) for model in models]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [results[model] for model in models]

    check_same_bits(program, device)


def test_an_op_that_fails_loses_nothing(device):
    def program():
        x = evicted_tensor(device)
        for mistake in (lambda: x.add_(x[:7]), lambda: x @ x[:7], lambda: x.copy_(x[:7]), lambda: x.random_(5, 2)):
            with pytest.raises(RuntimeError):
                mistake()
        return x

    check_same_bits(program, device)


def test_tensors_outlive_the_budget(device):
    expected = evicted_tensor(device)
    with stressed(device):
        kept, written = evicted_tensor(device), evicted_tensor(device)
        dependent = written * 2
    written.zero_()
    assert_identical([kept, dependent], [expected, expected * 2])


def test_a_side_stream_on_cuda(cuda):
    def program():
        stream = torch.cuda.Stream()
        results = []
        for _ in range(5):
            x = torch.randn(1024, 1024, device=cuda).sin()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(5_000_000)
                y = x * 2 + 1
                on_host = x.to("cpu", non_blocking=True)
            x.record_stream(stream)
            del x
            busy = torch.randn(1024, 1024, device=cuda).cos()
            torch.cuda.current_stream().wait_stream(stream)
            results += [y + busy, on_host]
        torch.cuda.synchronize()
        return results

    check_same_bits(program, cuda)


def test_graph_capture_on_cuda_is_refused_clearly(cuda):
    with remat.budget("1GiB"):
        x = torch.ones(10, device=cuda)
        with (
            pytest.raises(RuntimeError, match="CUDA graphs .* under a budget"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            x + 1
        assert (x + 1).sum().item() == 20
        assert torch.rand(3, device=cuda).max() < 1
