"""Forecasts, and the command's ways to record a step of an unmodified program."""

import json
import re
import textwrap

import pytest
import torch
from support import MIB, bytes_before_any_tensor, mlp, run_python

import remat

ON_THE_CPU = ["-m", "remat", "--device", "cpu", "--quiet"]

TRAINING = """
    import os, sys, torch
    layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(8)]
    model = torch.nn.Sequential(*layers)
    first, second = (torch.optim.AdamW(each.parameters()) for each in (model[:4], model[4:]))
    os.chdir(os.path.dirname(__file__))
    with open("log.txt", "w") as log:
        for step in range(int(sys.argv[1])):
            print(step, file=log)
            model(torch.randn(4096, 64)).square().mean().backward()
            for optimizer in first, second:
                optimizer.step()
                optimizer.zero_grad()
    print("finished")
"""


LOOPS = """
    import dataclasses, logging, sys, threading, torch
    def mlp(depth):
        layers = (torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(depth))
        return torch.nn.Sequential(*layers)
    model = mlp(8)
    def backward(module):
        module(torch.randn(4096, 64)).square().mean().backward()
    def plain(steps=100, kind=torch.optim.Adam):
        optimizer = kind(model.parameters())
        for _ in range(steps):
            backward(model), optimizer.step(), optimizer.zero_grad()
    def every_fifth_step():
        critic = mlp(1)
        often, seldom = (torch.optim.Adam(each.parameters()) for each in (critic, model))
        for step in range(100):
            backward(critic), often.step(), often.zero_grad()
            if step % 5 == 4:
                backward(model), seldom.step(), seldom.zero_grad()
    def beside_an_idle_optimizer():
        idle = torch.optim.SGD(mlp(1).parameters())
        plain()
    def after_another_optimizer():
        earlier = torch.optim.SGD(mlp(1).parameters())
        earlier.step()
        plain(steps=4)
        sys.exit()
    def within_backward():
        optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}
        def update(parameter):
            optimizers[parameter].step(), optimizers[parameter].zero_grad()
        for each in optimizers:
            each.register_post_accumulate_grad_hook(update)
        for _ in range(100):
            backward(model)
    def in_a_thread():
        thread = threading.Thread(target=plain)
        thread.start(), thread.join()
    def compiled(kind=torch.optim.Adam, steps=100, **options):
        torch._logging.set_logs(dynamo=logging.ERROR)  # It warns of any optimizer, with remat or without.
        torch._dynamo.config.error_on_recompile = True
        optimizer = kind(model.parameters())
        update = torch.compile(lambda: optimizer.step(), backend="eager", **options)
        for _ in range(steps):
            backward(model), update(), optimizer.zero_grad()
    def compiled_as_one_graph(steps=100):
        class Descent(torch.optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {})
            def step(self):
                for each in self.param_groups[0]["params"]:
                    each.detach().sub_(each.grad)
            def zero_grad(self):
                model.zero_grad()
        compiled(Descent, steps, fullgraph=True)
    def unhashable():
        plain(kind=dataclasses.dataclass(type("Adam", (torch.optim.Adam,), {}), init=False))
    globals()[sys.argv[1]]()
    print("finished")
"""


def ops_in(trace):
    return [event["name"] for event in map(json.loads, trace.read_text().splitlines()) if event.get("event") == "op"]


def test_a_profiles_forecast_agrees_with_real_runs(device):
    def step():
        mlp(device, width=256, depth=12)(torch.randn(1024, 256, device=device)).square().mean().backward()

    with remat.budget(bytes_before_any_tensor(device) + 256 * MIB, device=device):
        remat.reset_stats()
        with remat.profile() as profile:
            step()
        peak = remat.stats().peak_bytes
    forecast = profile.forecast
    assert forecast.peak_bytes == pytest.approx(peak, rel=0.05)
    smallest = forecast.smallest_budget()
    assert forecast.smallest_budget(host="1GiB") < smallest < peak
    assert forecast.slowdown(None) == 1 < forecast.slowdown(smallest)
    assert forecast.slowdown("64KiB") is None
    with remat.budget(int(1.05 * smallest), device=device):
        step()
    with remat.budget(int(1.05 * forecast.smallest_budget(host="1GiB")) + MIB, host="1GiB", device=device):
        step()


def test_a_block_with_no_op_has_no_forecast():
    with remat.budget("1MiB", device="cpu"), remat.profile() as profile:
        pass
    assert profile.forecast is None


def test_the_forecast_stops_the_program_and_leaves_its_files_whole(tmp_path):
    finished = run_python(tmp_path, TRAINING, *ON_THE_CPU, "--forecast", after=["100"])
    assert (finished.returncode, finished.stderr) == (0, "")
    assert (tmp_path / "log.txt").read_text() == "0\n1\n2\n"
    assert "finished" not in finished.stdout
    assert 16 < float(re.search(r"peaks at ([\d.]+) MiB", finished.stdout)[1]) < 24
    slowdowns = [float(each) for each in re.findall(r"(?m)^ +[\d.]+ MiB +([\d.]+)", finished.stdout)]
    assert len(slowdowns) >= 4 and slowdowns[0] == 1 < slowdowns[-1]


@pytest.mark.parametrize(
    "loop",
    [
        "every_fifth_step",
        "beside_an_idle_optimizer",
        "after_another_optimizer",
        "within_backward",
        "in_a_thread",
        "compiled",
        "compiled_as_one_graph",
        "unhashable",
    ],
)
def test_the_forecast_covers_a_whole_step_of_any_loop(tmp_path, loop):
    finished = run_python(tmp_path, LOOPS, *ON_THE_CPU, "--forecast", after=[loop])
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "finished" not in finished.stdout
    # Each of the 8 layers keeps 2 MiB for the backward pass, whose largest op needs 3.
    assert 16 < float(re.search(r"peaks at ([\d.]+) MiB", finished.stdout)[1]) < 24
    assert 3 < float(re.search(r"smallest budget is ([\d.]+) MiB", finished.stdout)[1]) < 5


@pytest.mark.parametrize("loop", ["compiled", "compiled_as_one_graph"])
def test_a_trace_holds_one_step_of_a_compiled_optimizer(tmp_path, loop):
    trace = tmp_path / "step.jsonl"
    finished = run_python(tmp_path, LOOPS.replace("=100", "=5"), *ON_THE_CPU, "--trace", trace, after=[loop])
    assert (finished.returncode, finished.stdout) == (0, "finished\n"), finished.stderr
    assert ops_in(trace).count("gelu") == 8


def test_a_step_of_a_few_bytes_has_a_forecast():
    with remat.budget("1MiB", device="cpu"), remat.profile() as profile:
        torch.ones(3).sin()
    assert "One step peaks at" in str(profile.forecast)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_report_and_a_trace_hold_one_step(tmp_path, steps):
    (tmp_path / "out").mkdir()
    flags = ["--report", "report.html", "--trace", "step.jsonl", "--stats"]
    finished = run_python(tmp_path, TRAINING, *ON_THE_CPU, *flags, after=[str(steps)], cwd=tmp_path / "out")
    assert (finished.returncode, finished.stdout) == (0, "finished\n"), finished.stderr
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["report.html", "step.jsonl"]
    assert ops_in(tmp_path / "out/step.jsonl").count("gelu") == 8
    assert "smallest_budget_bytes" in (tmp_path / "out/report.html").read_text()
    assert finished.stderr.index("recomputations") < finished.stderr.index("Its smallest budget")


def test_a_program_with_no_optimizer_is_one_step(tmp_path):
    source = "import torch; print(torch.ones(1 << 20).sin().cos().sum().item() > 0)"
    finished = run_python(tmp_path, source, *ON_THE_CPU, "--forecast", "--trace", tmp_path / "step.jsonl")
    assert finished.stdout.startswith("True\nOne step peaks at 8.00 MiB"), finished.stderr
    assert {"sin", "cos"} <= set(ops_in(tmp_path / "step.jsonl"))


def test_a_launcher_does_not_overwrite_its_childs_trace(tmp_path):
    (tmp_path / "child.py").write_text(textwrap.dedent(TRAINING))
    source = "import subprocess, sys, torch; torch.ones(5); subprocess.run([sys.executable, sys.argv[1], '4'])"
    trace = tmp_path / "step.jsonl"
    finished = run_python(tmp_path, source, *ON_THE_CPU, "--trace", trace, after=[tmp_path / "child.py"])
    assert ops_in(trace).count("gelu") == 8, finished.stderr


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--report", "nowhere/report.html"], "cannot write nowhere/report.html"),
        (["--trace", "train.py"], "looks like a program"),
        (["--trace", "same", "--report", "same"], "the same file"),
    ],
)
def test_mistakes_are_refused_before_the_program(tmp_path, flags, complaint):
    finished = run_python(tmp_path, "print('ran')", *ON_THE_CPU, *flags, cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (2, "") and complaint in finished.stderr


@pytest.mark.parametrize(("variable", "ranks"), [("NO_RANKS", 1), ("LOCAL_WORLD_SIZE", 4)])
def test_an_automatic_host_budget_is_shared_among_the_ranks(monkeypatch, variable, ranks):
    monkeypatch.setattr(remat._C, "spare_host_memory", lambda: 1000 * MIB)
    monkeypatch.setenv(variable, str(ranks))
    with remat.budget(4 * MIB, host="auto", device="cpu"):
        assert remat.stats().host_budget_bytes == 800 * MIB // ranks
        tensors = [torch.tensor([1.0] * (MIB // 4)) for _ in range(8)]
        held = remat.stats().host_bytes
        assert held >= 4 * MIB
        monkeypatch.setattr(remat._C, "spare_host_memory", lambda: 0)
        remat.set_budget(4 * MIB, host="auto", device="cpu")
        assert remat.stats().host_budget_bytes == held
        del tensors
