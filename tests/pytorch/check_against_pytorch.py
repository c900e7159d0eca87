#!/usr/bin/env python3
"""Checks remat's ops, optimizers and whole ResNet training steps against PyTorch on the CPU.

Needs torch, torchvision and safetensors. Exits with 77 if one is missing.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

try:
    import torch
    import torchvision
    from safetensors import safe_open
    from safetensors.torch import load_file
except ImportError as error:
    print(f"NOT CHECKED AGAINST PYTORCH: {error}")
    sys.exit(77)


def relative_error(actual, expected):
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual.double() - expected.double()).norm() / (expected.double().norm() + 1e-12))


def check_ops(path):
    tensors = load_file(path)
    with safe_open(path, "pt") as file:
        expressions = file.metadata()
    for name, expression in sorted(expressions.items()):
        x = []
        while (key := f"{name}/input{len(x)}") in tensors:
            x.append(tensors[key].clone().requires_grad_(f"{name}/grad{len(x)}" in tensors))
        output = eval(expression, {"torch": torch, "F": torch.nn.functional, "x": x})
        ours = tensors[f"{name}/output"]
        errors = [relative_error(ours, output.detach()) if ours.dtype == output.dtype else float("inf")]
        if output.requires_grad:
            output.backward(tensors[f"{name}/output_grad"])
            errors += [relative_error(tensors[f"{name}/grad{i}"], t.grad) for i, t in enumerate(x) if t.requires_grad]
        yield name, float(torch.tensor(errors).max()), 1e-2 if output.dtype == torch.bfloat16 else 2e-5


def check_optimizers(path):
    tensors = load_file(path)
    start, grads = tensors.pop("start"), tensors.pop("grads")
    for expression, ours in tensors.items():
        weight = start.clone().requires_grad_()
        optimizer = eval(expression, {**vars(torch.optim), "x": [weight]})
        for grad in grads:
            weight.grad = grad.clone()
            optimizer.step()
        yield expression, relative_error(ours, weight.detach()), 1e-6


def training_step(tensors, name, precision):
    """The loss, the logits, and how the step changed the weights and the buffers."""
    model = getattr(torchvision.models, name)()
    before = {key.removeprefix("before/"): value for key, value in tensors.items() if key.startswith("before/")}
    model.load_state_dict(before)
    images = tensors["images"]
    if precision == "fp64":
        model, images = model.double(), images.double()
    sgd = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-4)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
        logits = model(images)
        loss = torch.nn.functional.cross_entropy(logits, tensors["labels"])
    loss.backward()
    sgd.step()

    def results(loss, logits, after):
        def change(named):
            return torch.cat([(after[key].double() - before[key].double()).flatten() for key, _ in named])

        weights, buffers = change(model.named_parameters()), change(model.named_buffers())
        return {"loss": loss.detach(), "logits": logits.detach(), "weights": weights, "buffers": buffers}

    ours = results(tensors["loss"], tensors["logits"], {key: tensors[f"after/{key}"] for key in before})
    return ours, results(loss, logits, model.state_dict())


def check_training_step(path):
    """Rounding flips ReLUs, so the yardstick is how far PyTorch, at the same precision, is from its float64 self."""
    name, precision = path.name.split("-")
    tensors = load_file(path)
    ours, exact = training_step(tensors, name, "fp64")
    _, peer = training_step(tensors, name, precision)
    floors = {"loss": 1e-5, "logits": 1e-5, "buffers": 1e-5, "weights": 2e-2}
    for part, floor in floors.items():
        limit = max(3 * relative_error(peer[part], exact[part]), 1e-2 if precision == "bf16" else floor)
        yield f"{path.name} {part}", relative_error(ours[part], exact[part]), limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dump_cases", help="the program of that name, in the build's bin folder")
    parser.add_argument("--device", default="cpu+remat")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([arguments.dump_cases, name, "--device", arguments.device], check=True)
        results = [*check_ops(folder / "ops"), *check_optimizers(folder / "optimizers")]
        for path in sorted(folder.glob("resnet*")):
            results += check_training_step(path)
    failures = 0
    for name, error, limit in results:
        failures += not error <= limit
        if not error <= limit or name.startswith("resnet"):
            print(f"{'ok' if error <= limit else 'FAILED'}: {name}: relative error {error:.1e}, limit {limit:.1e}")
    print(f"pytorch: {len(results) - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
