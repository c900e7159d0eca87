"""Bytes that change with no op that remat sees never change a tensor that was computed from them."""

import copy
import multiprocessing

import numpy
import pytest
import torch
from support import (
    MIB,
    assert_identical,
    bytes_before_any_tensor,
    check_same_bits,
    mlp,
    recomputed_ops,
    stressed,
    train,
)

import remat


def check_kept_outputs(program, device):
    """The program's results are read only after all that can be evicted has been."""

    def run():
        torch.manual_seed(0)
        kept = program()
        if remat._C.has_budget(device):
            remat._C.evict_all(device)
        return kept

    expected = run()
    with remat.budget(bytes_before_any_tensor(device) + 32 * MIB, device=device):
        assert_identical(run(), expected)


def test_an_input_on_a_reused_numpy_buffer_that_requires_grad():
    def program():
        model, buffer, kept = torch.nn.Linear(64, 64), numpy.empty((256, 64), numpy.float32), []
        for batch in range(4):
            buffer[:] = batch
            kept.append(model(torch.from_numpy(buffer).requires_grad_()))
        sum(kept).sum().backward()
        return kept

    check_kept_outputs(program, "cpu")


def hidden_alias(weight):
    """It starts within the weight's block, so remat cannot tell whose bytes an op on it writes."""
    return torch.from_dlpack(weight.detach()[1:])


def run_batches(model, write, device, backward):
    kept = []
    for _ in range(4):
        with torch.set_grad_enabled(backward):
            output = model(torch.randn(256, 64, device=device))
        if backward:
            output.square().mean().backward()
        kept.append(output.detach())
        write()
    return kept


@pytest.mark.parametrize("backward", [False, True], ids=["inference", "training"])
def test_a_weight_is_written_through_a_kept_alias(device, backward):
    def program():
        model = torch.nn.Linear(64, 64, device=device)
        alias = hidden_alias(model.weight)
        return run_batches(model, lambda: alias.mul_(0.5), device, backward)

    check_kept_outputs(program, device)


@pytest.mark.parametrize("backward", [False, True], ids=["inference", "training"])
def test_a_weight_is_written_element_by_element(backward):
    def program():
        model = torch.nn.Linear(64, 64)
        return run_batches(model, lambda: model.weight.data.apply_(lambda value: value / 2), "cpu", backward)

    check_kept_outputs(program, "cpu")


def test_a_weight_is_written_by_another_process():
    def halve(weight):
        child = multiprocessing.get_context("fork").Process(target=weight.mul_, args=[0.5])
        child.start()
        child.join()

    def program():
        model = torch.nn.Linear(64, 64).share_memory()
        return run_batches(model, lambda: halve(model.weight.data), "cpu", backward=True)

    check_kept_outputs(program, "cpu")


def test_a_write_before_the_backward_pass_is_an_error_and_no_wrong_value(device):
    with stressed(device):
        model = torch.nn.Linear(63, 65, device=device)
        alias = hidden_alias(model.weight)
        output = model(torch.randn(256, 63, device=device))
        right = output.sum().item()
        # The last element lies beyond the words that a GPU's checksum reads in pairs.
        for element in (alias[3, 5], alias[-1, -1]):
            before = element.item()
            element.neg_()
            with pytest.raises(RuntimeError, match="a weight that it read has been changed"):
                output.sum()
            element.fill_(before)
            assert output.sum().item() == right


def test_activations_are_still_recomputed_from_weights_whose_pointer_is_out(device):
    def program():
        model = mlp(device)
        pointers = [each.data_ptr() for each in model.parameters()]
        trained = train(model, lambda: model(torch.randn(32, 64, device=device)).square().mean())
        assert pointers == [each.data_ptr() for each in model.parameters()]
        return trained

    assert "addmm" in recomputed_ops(check_same_bits(program, device))


def test_a_copy_of_a_model_keeps_its_weights_when_the_original_changes_through_a_pointer():
    def program():
        model = mlp("cpu")
        weight = next(model.parameters()).detach().numpy()
        twin = copy.deepcopy(model)
        weight *= 1.25
        return twin(torch.ones(4, 64)).detach()

    check_same_bits(program, "cpu")


def test_a_weight_may_change_after_a_backward_pass_that_ran_in_parts_alone():
    def program():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU())
        weight = model[0].weight.detach().numpy()
        result = model(torch.randn(8, 64))
        result.square().mean().backward()
        weight *= 2
        return result.detach().clone()

    expected = program()
    with stressed("cpu", defer_above=512):
        assert_identical(program(), expected)
