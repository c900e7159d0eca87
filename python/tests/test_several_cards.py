"""Tensors are copied between two cards, and a model lies across them, with a budget on either or on both."""

import contextlib
import gc

import pytest
import torch
from conftest import NO_GPU
from support import MIB, assert_identical, bytes_before_any_tensor, mlp, run_python, train
from torch import nn

import remat

CARDS = ("cuda:0", "cuda:1")

with_each_budget = pytest.mark.parametrize("budgeted", [CARDS[:1], CARDS[1:], CARDS], ids="+".join)
each_way = pytest.mark.parametrize(("source", "target"), [CARDS, CARDS[::-1]])

# PyTorch copies the first kind as bytes. For the others it runs a kernel that writes to the peer, or where it has no
# access, goes through temporaries.
COPIES = {
    "contiguous": lambda x, target: x.to(target),
    "non-blocking": lambda x, target: x.to(target, non_blocking=True),
    "from a strided view": lambda x, target: x[1::2, ::3].to(target),
    "into a strided view": lambda x, target: torch.zeros(len(x), 2, x.shape[1], device=target)[:, 1].copy_(x),
    "casting": lambda x, target: x.to(target, torch.bfloat16),
    "broadcasting": lambda x, target: torch.empty_like(x, device=target).copy_(x[0]),
}


@pytest.fixture(autouse=True)
def need_two_cards():
    if torch.cuda.device_count() < 2:
        pytest.skip(f"FEWER THAN TWO CARDS. For the second, {NO_GPU}")


@contextlib.contextmanager
def budgets(cards, room=64 * MIB, is_stressed=False):
    """With `is_stressed`, every result is evicted as soon as it is made."""
    gc.collect()
    with contextlib.ExitStack() as stack:
        for card in cards:
            stack.enter_context(remat.budget(bytes_before_any_tensor(card) + room, device=card))
            stack.callback(remat._C.set_stressed, card, False)
            remat._C.set_stressed(card, is_stressed)
        yield


def numbers():
    return torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0))


@with_each_budget
@each_way
@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_and_a_second_one(budgeted, source, target, kind):
    with budgets(budgeted):
        for values in (numbers(), -numbers()):
            copied = COPIES[kind](values.to(source), target)
            assert copied.device == torch.device(target)
            assert_identical(copied.cpu(), COPIES[kind](values, "cpu"))


@each_way
@pytest.mark.parametrize("on_both", [False, True], ids=["on the source", "on both"])
@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_of_an_evicted_tensor(source, target, on_both, kind):
    with budgets(CARDS if on_both else [source]):
        values = numbers().to(source)
        doubled = values * 2
        remat._C.evict_all(source)
        assert remat._C.is_evicted(doubled)
        assert_identical(COPIES[kind](doubled, target).cpu(), COPIES[kind](numbers() * 2, "cpu"))
        assert remat.stats(source).recomputations > 0


@each_way
def test_a_copy_into_half_of_an_evicted_tensor(source, target):
    expected = numbers() * 2
    expected[:, ::2] = 1
    with budgets(CARDS):
        values = numbers().to(target)
        doubled = values * 2
        remat._C.evict_all(target)
        assert remat._C.is_evicted(doubled)
        doubled[:, ::2].copy_(torch.ones(1024, 512, device=source))
        remat._C.evict_all(target)
        assert_identical(doubled.cpu(), expected)


@each_way
def test_a_copy_keeps_its_value_when_the_source_changes(source, target):
    with budgets(CARDS, is_stressed=True):
        values = numbers().to(source)
        tripled = (values * 2).to(target) * 3
        values.zero_()
        assert_identical(tripled.cpu(), numbers() * 2 * 3)


def train_across_the_cards():
    torch.manual_seed(0)
    halves = nn.ModuleList(mlp(card, width=256, depth=12) for card in CARDS)

    def loss():
        hidden = halves[0](torch.randn(4096, 256, device=CARDS[0]))
        return halves[1](hidden.to(CARDS[1])).square().mean()

    losses, weights = train(halves, loss)
    draws = [torch.rand(4, device=card).cpu() for card in CARDS]  # The generators must end in the same state too.
    return losses, [each.cpu() for each in weights.values()], draws


@with_each_budget
@pytest.mark.parametrize(("room", "is_stressed"), [(64 * MIB, False), (512 * MIB, True)], ids=["tight", "stressed"])
def test_a_model_across_the_cards_trains_with_the_same_bits(budgeted, room, is_stressed):
    expected = train_across_the_cards()  # Each half saves 108 MiB for its backward pass.
    with budgets(budgeted, room, is_stressed):
        assert_identical(train_across_the_cards(), expected)
        for stats in map(remat.stats, budgeted):
            assert stats.evictions > 0 and stats.recomputations > 0 and stats.peak_bytes <= stats.budget_bytes


# PyTorch enables a peer's access once in a process, at the first copy.
@pytest.mark.parametrize("copies_first", [False, True], ids=["budgets first", "copies first"])
def test_the_first_copy_of_a_process(tmp_path, copies_first):
    source = f"""
        import torch, remat

        def copy_each_way():
            values = torch.randn(1024, 1024)
            pair = [values.to(card) for card in {CARDS}]
            for mine, other in (pair, pair[::-1]):
                assert torch.equal(mine.to(other.device).cpu(), values)
                assert torch.equal(mine[:, ::2].to(other.device, torch.half).cpu(), values[:, ::2].half())

        if {copies_first}:
            copy_each_way()
        for card in {CARDS}:
            remat.set_budget("1GiB", device=card)
        copy_each_way()
        fillers = [torch.empty(256 << 20, dtype=torch.uint8, device=card) for card in {CARDS}]
        copy_each_way()  # into pages that were mapped since
    """
    finished = run_python(tmp_path, source)
    assert finished.returncode == 0, finished.stderr
