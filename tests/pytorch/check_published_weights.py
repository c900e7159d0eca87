#!/usr/bin/env python3
"""Checks that weights pass between PyTorch and remat in both directions, and give the same logits in float32.

Needs torch, torchvision, transformers and safetensors; exits with 77 without them. The two published models come from
Hugging Face's hub, and are skipped if it cannot be reached.
PYTHONPATH must name tests/support.
"""

import subprocess
import sys
import unittest
from pathlib import Path

try:
    import torch
    import torchvision
    import transformers
    from safetensors.torch import load_file, save_file
except ImportError as error:
    print(f"NOT CHECKED AGAINST PYTORCH: {error}")
    sys.exit(77)

from check_against_pytorch import relative_error
from program_test import PROGRAMS, REMAT, ProgramTest

CONVERTER = Path(__file__).parents[2] / "tools" / "pth_to_safetensors.py"


class PublishedWeights(ProgramTest):
    def setUp(self):
        super().setUp()
        torch.manual_seed(0)

    def run_remat(self, kind, weights, data):
        save_file({"input": data}, self.folder / "input")
        self.run_command(PROGRAMS / "run_published", kind, weights, self.folder, "--device", REMAT)
        return load_file(self.folder / "output")

    def assert_close(self, what, actual, expected):
        error = relative_error(actual, expected.detach())
        print(f"{self.id().split('.')[-1]}: {what}: relative error {error:.1e}")
        self.assertLess(error, 1e-4)

    def assert_saved_loads_into(self, model):
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        model.load_state_dict(load_file(self.folder / "saved"))
        for name, tensor in model.state_dict().items():
            self.assertTrue(torch.equal(tensor, before[name]), name)

    def check_resnet(self, model, weights):
        images = torch.randn(2, 3, 224, 224)
        self.assert_close("logits", self.run_remat("resnet", weights, images)["logits"], model.eval()(images))
        self.assert_saved_loads_into(model)

    def check_gpt(self, folder):
        model = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).eval()
        tokens = torch.randint(model.config.vocab_size, (2, 140))
        ours = self.run_remat("gpt", folder, tokens)
        peer = model(tokens, labels=tokens)
        peer.loss.backward()
        self.assert_close("logits", ours["logits"], peer.logits)
        self.assert_close("loss", ours["loss"], peer.loss)
        grads = [(ours[name].flatten(), p.grad.flatten()) for name, p in model.transformer.named_parameters()]
        self.assert_close("gradients", *map(torch.cat, zip(*grads, strict=True)))
        self.assert_saved_loads_into(model.transformer)

    def test_timm_resnet50(self):
        weights = self.download("timm/resnet50.a1_in1k", "model.safetensors") / "model.safetensors"
        model = torchvision.models.resnet50()
        model.load_state_dict(load_file(weights))
        self.check_resnet(model, weights)

    def test_openai_gpt2(self):
        self.check_gpt(self.download("openai-community/gpt2", "model.safetensors", "config.json"))

    def test_sharded_float16_gpt(self):
        config = transformers.GPT2Config(vocab_size=301, n_positions=160, n_embd=128, n_layer=2, n_head=2)
        config.bos_token_id = config.eos_token_id = 0
        transformers.GPT2LMHeadModel(config).half().save_pretrained(self.folder / "model", max_shard_size="300KB")
        self.assertGreater(len(list(self.folder.glob("model/*.safetensors"))), 1)
        self.check_gpt(self.folder / "model")

    def test_converted_training_checkpoint(self):
        model = torchvision.models.resnet34().to(memory_format=torch.channels_last)
        state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
        torch.save({"epoch": 3, "state_dict": state}, self.folder / "run.pth")
        command = [sys.executable, CONVERTER, self.folder / "run.pth"]
        subprocess.run(command, check=True)
        self.check_resnet(model, self.folder / "run.safetensors")
        for flags, cause in (([], "--force"), (["--force", "--key", "epoch"], "no state dict")):
            self.assertIn(cause, subprocess.run([*command, *flags], capture_output=True, text=True).stderr)


if __name__ == "__main__":
    unittest.main()
