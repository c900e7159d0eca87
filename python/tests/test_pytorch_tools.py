"""PyTorch's profiler, generators, optimizers and memory tools work under a budget."""

import contextlib
import signal
import threading
import time

import pytest
import torch
from support import MIB, bytes_before_any_tensor, check_same_bits, mlp, run_python, stressed
from torch.profiler import ProfilerActivity, profile

import remat


def test_the_profiler_with_stacks(device, tmp_path):
    with remat.budget("1GiB", device=device):
        model = mlp(device)
        with profile(activities=[ProfilerActivity.CPU], with_stack=True) as recorded:
            model(torch.ones(4, 64, device=device))
    recorded.export_chrome_trace(str(tmp_path / "trace.json"))
    assert "nn.Module: Linear_2" in (tmp_path / "trace.json").read_text()


def test_the_profiler_sees_the_arena(device):
    with remat.budget("1GiB", device=device):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            kept = torch.ones(MIB, device=device).flip(0)
    changes = [event.nbytes() for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert [change for change in changes if abs(change) > 256] == [kept.nbytes, kept.nbytes, -kept.nbytes]


def test_a_generators_state_is_taken_while_a_random_result_is_evicted(device):
    def program():
        batch = torch.ones(1 << 16).numpy().copy()
        batch = torch.from_numpy(batch).to(device, copy=True)
        kept = torch.nn.functional.dropout(batch[:4096])
        del batch
        return torch.get_rng_state(), torch.get_device_module(device) is torch.cpu or torch.cuda.get_rng_state(), kept

    check_same_bits(program, device)


def test_another_thread_never_sees_a_generator_that_is_set_back(device):
    generator = torch.default_generator if device == "cpu" else torch.cuda.default_generators[0]
    with stressed(device):
        noise = torch.rand(1 << 16, device=device)
        expected, states, done = generator.get_state().numpy().tobytes(), set(), threading.Event()

        def watch():
            while not done.is_set():
                states.add(generator.get_state().numpy().tobytes())

        watcher = threading.Thread(target=watch)
        watcher.start()
        for _ in range(40):
            noise.sum()
        done.set()
        watcher.join()
    assert states == {expected}


def test_results_can_be_evicted_after_an_optimizers_step_has_raised(device):
    with stressed(device):
        optimizer = torch.optim.SGD(mlp(device).parameters())
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        with torch.no_grad():
            assert remat._C.is_evicted(torch.rand(4096, device=device))


def test_ctrl_c_never_leaves_a_module_entered():
    model = torch.nn.Sequential(*[torch.nn.Identity() for _ in range(20)])
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with remat.budget("64MiB", device="cpu"):
            for _ in range(500):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, 0.0003)
                    while signal.getitimer(signal.ITIMER_REAL)[0] > 0:
                        model(1)
                    time.sleep(0.01)
                remat._C.leave_module(outer := remat._C.enter_module(model))
                assert outer == 0
    finally:
        signal.signal(signal.SIGALRM, handler)


def test_modules_that_share_a_large_one_do_not_each_walk_it():
    looks = []

    class Counting(torch.nn.Identity):
        def __getattribute__(self, name):
            looks.extend([name] if name == "__dict__" else [])
            return super().__getattribute__(name)

    shared = torch.nn.ModuleList(Counting() for _ in range(300))
    layers = [torch.nn.Tanh() for _ in range(300)]
    for layer in layers:
        layer.shared = shared
    with remat.budget("1GiB", device="cpu"):
        looks.clear()
        for layer in layers:
            layer(torch.ones(64))
    assert 300 <= len(looks) < 10 * 300


def test_a_host_budget_where_addresses_are_limited(tmp_path):
    source = """
        import mmap, os, resource, torch, remat
        remat._hooks.install()
        used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        half = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
        resource.setrlimit(resource.RLIMIT_AS, (used + half + (100 << 20),) * 2)
        remat.set_budget("32MiB", host="256MiB", device="cpu")
        print(torch.ones(99).sum().item())
    """
    finished = run_python(tmp_path, source)
    assert finished.stdout == "99.0\n", finished.stderr


def test_mem_get_info_counts_the_budgets_as_free_on_cuda(cuda):
    of_card = torch.cuda.mem_get_info()[1]
    outside = bytes_before_any_tensor(cuda)
    with remat.budget(outside + 64 * MIB, host=100 * MIB):
        kept = torch.ones(MIB).to(cuda)
        expected = (164 * MIB - kept.nbytes, of_card)
        assert torch.cuda.mem_get_info() == torch.accelerator.get_memory_info(0) == expected
    assert torch.cuda.mem_get_info(cuda)[1] == of_card


def test_the_memory_fraction_binds_the_arena_on_cuda(cuda):
    cap = bytes_before_any_tensor(cuda) + 64 * MIB
    fraction = cap / torch.cuda.mem_get_info()[1]
    try:
        with remat.budget(None):
            torch.cuda.set_per_process_memory_fraction(fraction)
            assert torch.ones(60 * MIB, dtype=torch.uint8, device=cuda)[-1].item() == 1
            with pytest.raises(remat.OutOfMemory):
                torch.ones(65 * MIB, dtype=torch.uint8, device=cuda)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_snapshot_has_the_arena_and_its_history_on_cuda(cuda):
    with remat.budget("1GiB"):
        torch.cuda.memory._record_memory_history(stacks="python")
        try:
            kept = torch.ones(3 * MIB, device=cuda)
            snapshot = torch.cuda.memory._snapshot()
        finally:
            torch.cuda.memory._record_memory_history(None)
    (block,) = [each for segment in snapshot["segments"] for each in segment["blocks"] if each["size"] == kept.nbytes]
    assert block["state"] == "active_allocated" and any(frame["filename"] == __file__ for frame in block["frames"])
    assert ("alloc", block["address"]) in [(entry["action"], entry["addr"]) for entry in snapshot["device_traces"][0]]


def test_a_card_with_no_virtual_memory_management_on_cuda(cuda, tmp_path):
    source = """
        import torch, remat
        remat._C.pretend_no_virtual_memory(0)
        remat.set_budget("160MiB", host="64MiB")
        tensors = [torch.full([1 << 22], 1.0 * index, device="cuda") for index in range(20)]
        pointer = tensors[3].data_ptr()
        remat.set_budget("1GiB")
        print([each[-1].item() for each in tensors] == list(range(20)), pointer == tensors[3].data_ptr())
        print(remat.stats().recomputations > 0)
        del tensors
        remat.set_budget("1GiB")
        print(torch.ones(1 << 27, device="cuda")[-1].item())
    """
    finished = run_python(tmp_path, source)
    assert finished.stdout.split() == ["True", "True", "True", "1.0"], finished.stderr
    assert finished.stderr.count("has no virtual memory management") == 1
