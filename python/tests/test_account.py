"""Statistics, phases, profiles and traces, under PyTorch's names."""

import html
import json

import numpy
import pytest
import torch
from support import MIB, bytes_before_any_tensor, mlp, train
from torch import nn

import remat


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(256, 512, bias=False), nn.Linear(512, 128, bias=False)])
        self.add_module("<b>head", nn.Tanh())

    def forward(self, x):
        return getattr(self, "<b>head")(self.blocks[1](self.blocks[0](x)))


@pytest.fixture
def profile(device):
    with remat.budget("1GiB", device=device):
        model = Net().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        x = torch.ones(64, 256, device=device)
        with remat.profile(model) as profile:
            train(model, lambda: model(x).sum(), 1, optimizer)
    return profile


def test_memory_by_module_and_kind(profile):
    rows = {(row["name"], row["pass"]): row for row in json.loads(profile.to_json())["modules"]}
    weights = 256 * 512 * 4
    forward = rows["blocks.0", "forward"]
    assert (forward["type"], forward["inputs"], forward["outputs"]) == (
        "Linear",
        ["float32[64, 256]"],
        ["float32[64, 512]"],
    )
    assert forward["requested"]["activations"] == 64 * 512 * 4
    assert forward["at_peak"]["weights"] == weights
    assert rows["blocks.0", "backward"]["requested"]["gradients"] == weights
    assert rows["blocks.1", "backward"]["requested"]["gradients"] == weights / 2
    assert rows["blocks.0", "update"]["requested"]["optimizer state"] == 2 * weights
    assert "blocks.1" in str(profile)


def test_the_report_as_a_file_and_in_a_notebook(profile, tmp_path):
    profile.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "blocks.1" in page and "<b>head" not in page
    inline = profile._repr_html_()
    assert inline.count("<") == 2 and "blocks.1" in html.unescape(inline)
    profile.save_timeline(tmp_path / "timeline.json")
    assert any(
        event.get("name") == "mm" for event in json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    )


def test_a_profile_is_not_ready_within_its_block():
    with remat.budget("1GiB", device="cpu"), remat.profile() as profile, pytest.raises(RuntimeError, match="has ended"):
        str(profile)


def test_statistics(device):
    with remat.budget(bytes_before_any_tensor(device) + 3 * MIB, device=device):
        tensors = [torch.full([MIB // 4], float(i), device=device) for i in range(4)]
        assert remat.stats().evicted_bytes >= MIB
        assert [tensor[0].item() for tensor in tensors] == [0, 1, 2, 3]
    stats = remat.stats(device)
    dump = json.loads(stats.to_json())
    assert (dump["format"], dump["device"], dump["recomputations"]) == ("remat-stats", device, stats.recomputations)
    assert stats.ops[0].name == "full" and stats.ops[0].recomputations == stats.recomputations > 0
    assert f"Memory on {device}" in str(stats)


def test_a_phase(device, capsys):
    with remat.budget("1GiB", device=device), remat.phase("load") as phase:
        torch.ones(2 * MIB, device=device)
        kept = torch.ones(MIB, device=device)
    assert phase.device.after_bytes - phase.device.before_bytes == kept.nbytes
    assert phase.device.peak_bytes - phase.device.before_bytes == 8 * MIB
    assert capsys.readouterr().out.startswith("load: ")


def test_device_info(device):
    with remat.budget("1GiB", device=device):
        kept = torch.ones(8 * MIB, device=device)
        info = next(info for info in remat.device_info() if info.device == device)
    assert kept.nbytes <= info.reserved_bytes < info.total_bytes
    assert info.name in str(info)


def test_a_trace(device, tmp_path):
    with remat.budget("1GiB", device=device):
        model = mlp(device)
        with pytest.raises(RuntimeError, match="missing"), remat.trace(tmp_path / "missing" / "step.jsonl"):
            pytest.fail("a bad path must be refused before any work")
        with remat.trace(tmp_path / "step.jsonl"):
            model(torch.ones(32, 64, device=device)).sum().backward()
    text = (tmp_path / "step.jsonl").read_text()
    assert json.loads(text.splitlines()[0])["format"] == "remat-trace"
    assert text.count('"gelu"') == text.count('"gelu_backward"') == 3


def test_what_the_program_needs_stands_apart_from_what_is_kept(device):
    def program():
        remat.reset_stats()
        before = remat.stats().live_bytes
        # The results could be recomputed from the upload, so that stays after the program has let it go.
        x = torch.from_numpy(numpy.ones(MIB // 4, "float32"))
        x = torch.empty_like(x, device=device).copy_(x)
        results = [x.flip(0) for _ in range(8)]
        del x
        results[0].mul_(2)
        stats = remat.stats()
        return stats.live_bytes - before, stats.live_peak_bytes - before, stats

    with remat.budget("1GiB", device=device):
        *needs, stats = program()
    assert needs == [8 * MIB, 9 * MIB]
    assert stats.released_bytes == stats.resident_bytes - stats.live_bytes >= MIB
    assert "program's peak" in str(stats) and "kept to recompute from" in str(stats)

    with remat.budget(bytes_before_any_tensor(device) + 6 * MIB, host="1GiB", device=device):
        *needs, stats = program()
    assert needs == [8 * MIB, 9 * MIB] and stats.peak_bytes < stats.live_peak_bytes
