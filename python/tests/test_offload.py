"""With a host budget, models that are larger than the budget train with the same bits."""

import copy
import io
import pickle
import signal
import time

import pytest
import torch
from support import MIB, assert_identical, bytes_before_any_tensor, mlp, on_the_host, small_llama

import remat

# Its weights take 6 MiB.
SHAPE = {"width": 256, "depth": 24}


@pytest.mark.parametrize("kind", [{"fused": True}, {"foreach": True}, {"foreach": False}], ids=str)
def test_training_with_clipping_and_a_changing_rate(device, kind):
    def program():
        model = mlp(device, **SHAPE)
        model[-1][0].weight = model[0][0].weight
        optimizer = torch.optim.AdamW(model.parameters(), **kind)
        norms = []
        for step in range(3):
            optimizer.param_groups[0]["lr"] = 0.01 / (step + 1)
            for _ in range(2):
                model(torch.randn(64, 256, device=device)).square().mean().backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True).item())
            optimizer.step()
            optimizer.zero_grad()
        return norms, [each.sum().item() for each in model.parameters()], model[3][0].weight.detach()

    on_the_host(program, device)


def test_a_larger_model_is_saved_from_the_cpu_and_loaded(cuda):
    def program():
        file = io.BytesIO()
        torch.save({name: tensor.cpu() for name, tensor in mlp(cuda, **SHAPE).state_dict().items()}, file)
        file.seek(0)
        model = mlp(cuda, **SHAPE)
        model.load_state_dict(torch.load(file))
        return model(torch.randn(8, 256, device=cuda)).tolist()

    on_the_host(program, cuda)


def test_a_larger_model_and_its_optimizer_are_saved_and_resumed(device, tmp_path):
    def build():
        model = mlp(device, **SHAPE)
        model[-1][0].weight = model[0][0].weight
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        loss = model(torch.randn(8, 256, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    files = []

    def program():
        model, optimizer = build()
        step(model, optimizer)
        odd = {"row": model[1][0].weight.detach()[3], "codes": torch.arange(9, device=device).to(torch.uint16)}
        odd["parameter"] = model[2][0].weight
        files.append(tmp_path / str(len(files)))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "odd": odd}, files[-1])
        losses = [step(model, optimizer)]
        del model, optimizer
        model, optimizer = build()
        saved = torch.load(files[-1], map_location="cpu", mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        return [*losses, step(model, optimizer), step(model, optimizer)]

    on_the_host(program, device)
    plain, ours = map(torch.load, files)
    assert_identical(ours, plain)
    assert ours["odd"]["row"].untyped_storage() is ours["model"]["1.0.weight"].untyped_storage()
    assert isinstance(ours["odd"]["parameter"], torch.nn.Parameter) and ours["odd"]["parameter"].requires_grad


def test_safetensors_saves_a_larger_model_from_copies(device, tmp_path):
    import safetensors.torch

    files = []

    def program():
        model = mlp(device, **SHAPE)
        model[-1][0].weight = model[0][0].weight
        model.register_buffer("steps", torch.tensor(7, device=device))
        model.register_buffer("row", model[1][0].weight.detach()[3])
        files.append(tmp_path / str(len(files)))
        with remat.state_dict_on_cpu(model):
            safetensors.torch.save_model(model, files[-1])
            row = model.state_dict()["row"].tolist()
        model.state_dict()["steps"] += 1  # it is the model's own again
        return row, model.steps.item(), model(torch.randn(8, 256, device=device)).tolist()

    on_the_host(program, device)
    plain, ours = map(safetensors.torch.load_file, files)
    assert ours.keys() == plain.keys() and "23.0.weight" not in ours
    assert_identical([ours[name] for name in plain], plain)


def test_trainer_saves_and_resumes_a_larger_model(device, tmp_path):
    import safetensors.torch
    import transformers
    from torch.utils.serialization import config

    folders = []

    def program():
        folders.append(tmp_path / str(len(folders)))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(512, (8, 8))]
        for steps in (1, 2):
            model = small_llama(
                "cpu", hidden_size=128, intermediate_size=768, num_hidden_layers=4, tie_word_embeddings=True
            )
            arguments = transformers.TrainingArguments(
                folders[-1], max_steps=steps, save_steps=1, use_cpu=device == "cpu", report_to=[], disable_tqdm=True
            )
            loss = transformers.Trainer(model, arguments, train_dataset=rows).train(steps > 1).training_loss
        return loss

    # Trainer reads the optimizer's file into the CPU's memory, which is then the one with the budget.
    with config.patch("load.mmap", device == "cpu"):
        on_the_host(program, device)
    plain, ours = (safetensors.torch.load_file(folder / "checkpoint-2/model.safetensors") for folder in folders)
    assert ours.keys() == plain.keys() and "lm_head.weight" not in ours
    assert_identical(ours, plain)


def save_with_accelerate(model, folder):
    import accelerate

    accelerate.utils.save(model.state_dict(), folder / "model.safetensors", safe_serialization=True)


def save_with_the_hub(model, folder):
    import huggingface_hub

    huggingface_hub.save_torch_model(model, folder, max_shard_size="2MB")


LOOKS = {
    "deepcopy": lambda model, _: copy.deepcopy(model.state_dict()),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "storages": lambda model, _: {each.untyped_storage().nbytes() for each in model.parameters()},
    "compile": lambda model, _: torch.compile(model, backend="aot_eager")(model[0][0].bias.detach()),
    "accelerate": save_with_accelerate,
    "hub": save_with_the_hub,
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS.keys())
def test_looking_at_a_larger_model_does_not_keep_it_on_the_device(device, tmp_path, look):
    folders = []

    def program():
        model = mlp(device, **SHAPE).eval()
        folders.append(tmp_path / str(len(folders)))
        folders[-1].mkdir()
        look(model, folders[-1])
        if remat._C.has_budget(device):
            assert "tensors whose raw pointer was taken" not in remat.stats().unevictable
        model(torch.randn(8, 256, device=device)).sum().backward()
        return [each.grad.sum().item() for each in model.parameters()]

    on_the_host(program, device)
    plain, ours = ({file.name: file.read_bytes() for file in folder.iterdir()} for folder in folders)
    assert ours == plain


def test_an_empty_tensor_that_is_never_written_needs_no_room(device):
    with remat.budget(bytes_before_any_tensor(device) + 4 * MIB, host=64 * MIB, device=device):
        warm_up = torch.empty(3, 4 * MIB, device=device)
        assert (warm_up.shape, warm_up.device) == ((3, 4 * MIB), torch.device(device))
        with pytest.raises(remat.OutOfMemory):
            warm_up.zero_()
        with pytest.raises(remat.OutOfMemory):
            torch.empty(32 * MIB, device=device)
        remat.set_budget("1GiB", host=64 * MIB, device=device)
        assert warm_up.fill_(2).min().item() == 2


def test_a_larger_model_is_loaded_straight_to_the_device_on_cuda(cuda, tmp_path):
    import transformers

    small_llama("cpu", hidden_size=128, intermediate_size=768).save_pretrained(tmp_path)

    def program():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
        assert {each.device for each in model.parameters()} == {torch.device(cuda)}
        return model(torch.randint(512, (2, 8), device=cuda)).logits.tolist()

    on_the_host(program, cuda)


def test_an_update_in_parts_changes_all_of_its_tensors_or_none(device):
    outcomes = set()
    # The list takes 8 MiB. The larger of these host budgets leave room for its last and largest tensor.
    for host_mib in (5, 6, 7, 12):
        with remat.budget(bytes_before_any_tensor(device) + 4 * MIB, host=host_mib * MIB, device=device):
            sizes = [3 * MIB // 4] + [MIB // 16] * 20
            weights = [torch.zeros(size, device=device).requires_grad_() for size in sizes][::-1]
            remat._C.survey_module(module := torch.nn.ParameterList(weights))
            try:
                with torch.no_grad():
                    torch._foreach_add_(weights, 1.0)
                outcomes.add(expected := 1)
            except remat.OutOfMemory:
                outcomes.add(expected := 0)
            remat.set_budget("1GiB", host=host_mib * MIB, device=device)
            assert {each.max().item() for each in weights} == {expected}
            del weights, module
    assert outcomes == {0, 1}


def test_ctrl_c_among_the_copies_loses_nothing(device):
    def program():
        model = mlp(device, **SHAPE)
        x = torch.randn(8, 256, device=device)
        handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupts = 0
        try:
            for delay in range(1, 12):
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay / 500)
                    while signal.getitimer(signal.ITIMER_REAL)[0] > 0:
                        model(x).sum().backward()
                    time.sleep(1)
                except KeyboardInterrupt:
                    interrupts += 1
        finally:
            signal.signal(signal.SIGALRM, handler)
        assert interrupts > 0
        torch.manual_seed(1)
        model.zero_grad()
        model(x).sum().backward()
        return [each.grad.sum().item() for each in model.parameters()]

    on_the_host(program, device)


def test_plans_send_activations_to_the_host_though_the_model_fits(device):
    width = 256 if device == "cpu" else 2048  # or else the kernels are too short to hide a copy

    def program():
        model = mlp(device, width=width, depth=8)
        for _ in range(6):
            model.zero_grad()
            model(torch.randn(4 * width, width, device=device)).square().mean().backward()
            if remat._C.has_budget(device):
                remat._C.wait_for_plan(device)
        return [each.grad for each in model.parameters()]

    assert on_the_host(program, device, room=256 * width**2, host=1024 * width**2).planned_ops > 0


def test_a_pointer_to_a_tensor_on_the_host_gets_its_bytes(device):
    def program():
        model = mlp(device, **SHAPE)
        model(torch.randn(8, 256, device=device)).sum().backward()
        shared = torch.from_dlpack(model[-1][0].weight.grad)
        shared += 1
        model(torch.randn(8, 256, device=device)).sum().backward()
        return model[-1][0].weight.grad

    on_the_host(program, device)


def test_weights_make_way_between_blocks_that_cannot_move(device):
    def program():
        tables = [torch.randn(MIB // 4, device=device).requires_grad_() for _ in range(12)]
        pointed_at = []
        for table in tables * 2:
            table.square().sum().backward()
            pointed_at.append(table.grad[:64].clone())
            pointed_at[-1].data_ptr()
        return pointed_at

    on_the_host(program, device, room=10 * MIB)


def test_the_errors_name_the_host(device):
    cause = "optimizer state" if device == "cpu" else "held by tensors copied from another device"
    with remat.budget(bytes_before_any_tensor(device) + 4 * MIB, device=device):
        with pytest.raises(remat.OutOfMemory, match=rf"^[^\n]*{cause}[^\n]*--host-budget auto"):
            mlp(device, **SHAPE)
        with pytest.raises(RuntimeError, match="control group"):
            remat.set_budget("1GiB", host=2**60, device=device)
        assert remat.stats().host_budget_bytes == 0


def test_items_of_every_type_read_the_same_while_weights_wait_on_the_host(device):
    kinds = [torch.bool, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.complex128]

    def program():
        model = mlp(device, width=256, depth=24)
        numbers = model(torch.randn(4, 256, device=device)).detach() * 1000
        items = [numbers.to(kind)[3, 5].item() for kind in kinds]
        return repr([*items, torch.complex(numbers, numbers).conj()[1, 1].item(), bool(numbers.sum() > 0)])

    on_the_host(program, device)
