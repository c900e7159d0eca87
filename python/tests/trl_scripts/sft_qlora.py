"""sft_qlora.py MODEL DATA OUTPUT: TRL's SFTTrainer with QLoRA. It knows nothing of remat."""

import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig, set_seed
from trl import SFTConfig, SFTTrainer

model, data, output = sys.argv[1:]
on_gpu = torch.cuda.is_available()
torch.use_deterministic_algorithms(on_gpu)  # or else two plain runs differ there
set_seed(0)

trainer = SFTTrainer(
    model=model,
    args=SFTConfig(
        output,
        max_steps=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        gradient_checkpointing=False,
        use_cpu=not on_gpu,
        bf16=on_gpu,
    ),
    train_dataset=load_dataset("json", data_files=data, split="train"),
    quantization_config=BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16 if on_gpu else torch.float32,
    ),
    peft_config=LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
