"""Under python -m remat, each process of the program gets the budget on its own device."""

import os
import socket
import textwrap
import venv

import pytest
from support import MIB, run_python

ON_THE_CPU = ["-m", "remat", "--device", "cpu", "--budget", "8MiB"]


def output_of(folder, *sources, launcher=ON_THE_CPU, **options):
    finished = run_python(folder, "".join(map(textwrap.dedent, sources)), *launcher, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines(), finished.stderr


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_of_multiprocessing_have_the_budget_and_workers_do_not(tmp_path, method):
    source = """
        import multiprocessing, sys, torch

        class Result:
            def __init__(self, *facts):
                self.facts = facts

        def train(results):
            tensors = [torch.full([1 << 18], 1.0 * i) for i in range(20)]
            total, stats = sum(tensor[0].item() for tensor in tensors), sys.modules["remat"].stats()
            results.put(Result(total, stats.budget_bytes, stats.recomputations > 0))

        def collate(_):
            return "remat" in sys.modules, torch.ones(16 << 20, dtype=torch.uint8).numel() >> 20

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context=context))
            results = context.SimpleQueue()
            child = context.Process(target=train, args=[results])
            child.start()
            child.join()
            assert child.exitcode == 0
            print(*results.get().facts)
    """
    lines, errors = output_of(tmp_path, source, launcher=[*ON_THE_CPU, "--stats"], after=[method])
    assert lines == [f"({method == 'fork'}, 16)", f"190.0 {8 * MIB} True"]
    assert errors.count("Process ") == 1 and "full" in errors


def test_a_fork_server_that_has_imported_pytorch(tmp_path):
    source = """
        import multiprocessing
        from torch.utils.data import DataLoader

        def has_budget(*_):
            import remat
            return remat._C.has_budget("cpu")

        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch"])
            loader = DataLoader([0], num_workers=1, collate_fn=has_budget, multiprocessing_context=context)
            with context.Pool(1) as pool:
                print(*loader, pool.apply(has_budget))
    """
    assert output_of(tmp_path, source)[0] == ["False True"]


def test_subprocesses_have_the_budget_once_they_import_pytorch(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWNER = 'the user'")
    source = """
        import subprocess, sys

        REPORT = "print(sys.modules['remat'].stats().budget_bytes)"
        for code in (
            "import sitecustomize; print(sitecustomize.OWNER, 'torch' in sys.modules)",
            "import importlib.util; importlib.util.find_spec('torch'); import torch._dynamo; " + REPORT,
            "import remat; " + REPORT,
        ):
            subprocess.run([sys.executable, "-c", "import sys; " + code], check=True)
    """
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    lines, errors = output_of(
        tmp_path, source, launcher=[*ON_THE_CPU, "--quiet"], env=os.environ | {"PYTHONPATH": path}
    )
    assert (lines, errors) == (["the user False", str(8 * MIB), str(8 * MIB)], "")


def test_a_child_that_cannot_import_remat_says_so(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "child").mkdir()
    (tmp_path / "child/torch.py").write_text("__version__ = 'another'")
    source = """
        import subprocess
        subprocess.run(["../other/bin/python", "-c", "import torch; print('ran')"], cwd="child", check=True)
    """
    lines, errors = output_of(tmp_path, source, cwd=tmp_path)
    assert lines == ["ran"] and "has no budget, since" in errors


def test_inductors_processes_stay_outside(tmp_path):
    source = """
        import concurrent.futures, functools, multiprocessing, os, subprocess, sys
        from torch._inductor.compile_worker.utils import _async_compile_initializer
        from torch._inductor.utils import python_subprocess_env

        def has_remat():
            return "remat" in sys.modules

        if __name__ == "__main__":
            code = "import sys, torch; print('remat' in sys.modules)"
            subprocess.run([sys.executable, "-c", code], env=python_subprocess_env(), check=True)
            set_up = functools.partial(_async_compile_initializer, os.getpid())
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up) as pool:
                print(pool.submit(has_remat).result())
    """
    assert output_of(tmp_path, source)[0] == ["False", "False"]


def test_a_launcher_under_another_has_its_own_settings(tmp_path):
    (tmp_path / "inner.py").write_text("import remat; print(remat.stats().budget_bytes)")
    source = f"""
        import subprocess, sys
        subprocess.run([sys.executable, *{ON_THE_CPU}, "--budget", "16MiB", "inner.py"], check=True)
    """
    assert output_of(tmp_path, source, cwd=tmp_path)[0] == [str(16 * MIB)]


def test_torchrun_as_the_program(tmp_path, device):
    source = """
        import os, sys, torch
        torch.ones(64, device=sys.argv[1])
        sys.stdout.write(f"{os.environ['LOCAL_RANK']} {sys.modules['remat']._C.budget_bytes(sys.argv[1])}\\n")
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "remat", "--budget=1GB", *(["--device=cpu"] if device == "cpu" else [])]
    launcher += [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    lines, _ = output_of(tmp_path, source, launcher=launcher, after=[device])
    assert sorted(lines) == ["0 1000000000", "1 1000000000"]


# Runs the launcher with four pretended GPUs. use(N) stands for an op on one, and what reaches a GPU is printed.
WITH_PRETENDED_GPUS = """
    import builtins, contextlib, runpy, torch, remat
    from remat import _C, _cuda

    def start_driver():
        builtins.has_driver = True
        return 4

    def set_budget(device, count, host_count):
        if refusals:
            raise RuntimeError(refusals.pop())
        budgets[device] = count
        print(device, count, flush=True)

    def use(index):
        if watchers[-1] is not None:
            watchers[-1](f"cuda:{index}")

    watchers, budgets, builtins.refusals, builtins.use = [None], {}, [], use
    torch._C._cuda_init = torch._C._cuda_getDeviceCount = start_driver
    builtins.has_driver, torch.cuda._device_count_nvml, torch.cuda.current_device = False, lambda: 4, lambda: 0
    torch.cuda.default_stream, torch.cuda.stream = str, contextlib.nullcontext
    _cuda.make_cublas_workspaces = lambda device: use(device[-1])
    _C.on_first_gpu_use, _C.set_budget, _C.has_budget = watchers.append, set_budget, budgets.__contains__
    _C.budget_bytes, _C.host_budget_bytes, _C.clear_budget = budgets.get, lambda _: 0, budgets.pop
    _C.set_policy = _C.reset_stats = print
    _C.fuse_from = lambda *_: None
    runpy.run_module("remat", run_name="__main__")
"""
PROGRAMS_START = """
import contextlib, multiprocessing, remat

def use_in_fork(index):
    child = multiprocessing.get_context("fork").Process(target=use, args=[index])
    child.start()
    child.join()

"""


@pytest.mark.parametrize(
    ("flags", "rank", "source", "expected"),
    [
        ("", None, "print(has_driver)", "False"),
        ("", None, "remat.set_policy('lru'); use(2); use(3)", "cuda:2 4096, cuda:2 lru"),
        ("", None, "use_in_fork(0); use_in_fork(1)", "cuda:0 4096, cuda:1 4096"),
        ("", None, "remat.set_policy('lru'); use_in_fork(1)", "cuda:1 4096, cuda:1 lru"),
        ("--device=cuda:3", None, "use(0); use_in_fork(1)", "cuda:3 4096, cuda:1 4096"),
        ("", "1", "print('program'); use(0)", "cuda:1 4096, program"),
        ("", "7", "print('program'); use(0)", "program, cuda:0 4096"),
        ("", None, "remat.reset_stats(); use(1)", "cuda:0 4096, cuda:0"),
        ("", None, "remat.set_budget(8192, device=1); use(1)", "cuda:1 8192"),
        ("", None, "remat.set_budget(8192, device='cpu'); use(1); remat.reset_stats()", "cpu 8192, cuda:1 4096, cpu"),
        ("", None, "remat.clear_budget(); use(1); print('none')", "none"),
        ("", None, "with remat.budget(8192): use(0)", "cuda:0 4096, cuda:0 8192, cuda:0 4096"),
        ("", None, "refusals.append('full')\nwith contextlib.suppress(RuntimeError): use(1)\nuse(2)", "cuda:2 4096"),
    ],
)
def test_which_gpu_gets_the_budget(tmp_path, flags, rank, source, expected):
    (tmp_path / "train.py").write_text(PROGRAMS_START + source)
    environment = os.environ | {"LOCAL_RANK": rank or ""}
    arguments = ["--budget=4KiB", *flags.split(), tmp_path / "train.py"]
    lines, _ = output_of(tmp_path, WITH_PRETENDED_GPUS, launcher=[], after=arguments, env=environment)
    assert ", ".join(lines) == expected


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_claim_the_card_and_their_parent_does_not(tmp_path, cuda, method):
    source = """
        import sys, torch, remat

        def train(rank):
            tensors = [torch.full([16 << 20], 1.0 * i, device="cuda") for i in range(20)]
            total, stats = sum(tensor[0].item() for tensor in tensors), remat.stats()
            sys.stdout.write(f"{total} {stats.budget_bytes} {stats.recomputations > 0}\\n")

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[1])
            print(torch.cuda.is_initialized(), remat._C.has_budget("cuda:0"))
    """
    lines, errors = output_of(tmp_path, source, launcher=["-m", "remat", "--budget=512MiB", "--stats"], after=[method])
    assert lines == [f"190.0 {512 * MIB} True"] * 2 + ["False False"]
    assert errors.count("Process ") == 2 and "used no GPU" in errors


@pytest.mark.parametrize(
    "first_use",
    [
        "torch.ones(8).cuda()",
        "torch.tensor([1.0], device='cuda')",
        "torch.nn.Linear(8, 8).cuda()",
        "with torch.inference_mode(), torch.autocast('cuda'): torch.ones(8, device='cuda')",
        "with torch.cuda.stream(torch.cuda.Stream()): torch.ones(8, device='cuda')",
        "with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(torch.ones, 8, device='cuda').result()",
        "remat.stats()",
        "with remat.profile(): torch.ones(8, device='cuda')",
    ],
)
def test_the_first_use_of_a_gpu_sets_its_budget(tmp_path, cuda, first_use):
    source = f"""
        import concurrent.futures, torch, remat
        remat.set_policy("lru")
        torch.ones(8).sum()
        print(torch.cuda.is_initialized())
        {first_use}
        print(remat._C.has_budget("cuda:0"))
        tensors = [torch.full([16 << 20], 1.0 * i, device="cuda") for i in range(20)]
        print(sum(tensor[0].item() for tensor in tensors), remat.stats().policy)
    """
    assert output_of(tmp_path, source, launcher=["-m", "remat", "--budget=512MiB"])[0] == ["False", "True", "190.0 lru"]


def test_the_script_may_choose_the_visible_cards(tmp_path, cuda):
    source = "import os, torch; os.environ['CUDA_VISIBLE_DEVICES'] = ''; print(torch.cuda.is_available())"
    assert output_of(tmp_path, source, launcher=["-m", "remat"])[0] == ["False"]
