"""Unmodified transformers, peft, Lightning and Liger."""

import pytest
import torch
from support import MIB, check_same_bits, deterministic_algorithms, mlp, recomputed_ops, small_llama, train


@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}]
)
def test_generate(device, options):
    def program():
        prompt = torch.randint(3, 512, (2, 7), device=device)
        return small_llama(device, num_hidden_layers=2).generate(prompt, max_new_tokens=6, min_new_tokens=6, **options)

    check_same_bits(program, device)


def test_trainer_with_peft(device, tmp_path):
    import peft
    import transformers

    def program():
        model = peft.get_peft_model(small_llama("cpu"), peft.LoraConfig(lora_dropout=0.1, target_modules="all-linear"))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(512, (64, 96))]
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            logging_steps=1,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            use_cpu=device == "cpu",
            bf16=device != "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return model.state_dict()

    with deterministic_algorithms():
        check_same_bits(program, device, room=20 * MIB)


def test_lightning(device, tmp_path):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp("cpu", width=128, depth=16)

        def training_step(self, batch):
            loss = (self.net(batch) - batch).square().mean()
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def program():
        model = Regression()
        trainer = lightning.Trainer(
            accelerator=torch.device(device).type,
            devices=1,
            max_epochs=2,
            gradient_clip_val=1,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(list(torch.randn(3, 2048, 128).numpy()), batch_size=None))
        return model.state_dict()

    check_same_bits(program, device, room=28 * MIB)


def test_liger_on_cuda(cuda):
    liger = pytest.importorskip("liger_kernel.transformers")

    def program():
        model = small_llama(cuda, num_hidden_layers=2, use_cache=False)
        liger.apply_liger_kernel_to_llama(model=model)
        ids = torch.randint(512, (2, 64), device=cuda)
        return train(model, lambda: model(input_ids=ids, labels=ids).loss)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        recomputed = recomputed_ops(check_same_bits(program, cuda))
    assert all(any(part in name for name in recomputed) for part in ("swiglu", "rms_norm", "rope"))
