"""grpo.py MODEL DATA OUTPUT: TRL's GRPOTrainer. It knows nothing of remat."""

import sys

import torch
from datasets import load_dataset
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer

model, data, output = sys.argv[1:]
on_gpu = torch.cuda.is_available()
torch.use_deterministic_algorithms(on_gpu)  # or else two plain runs differ there
set_seed(0)


def reward_distinct_words(completions, **_):
    return [float(len(set(completion.split()))) for completion in completions]


trainer = GRPOTrainer(
    model=model,
    reward_funcs=reward_distinct_words,
    args=GRPOConfig(
        output,
        max_steps=2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=300,
        beta=0.04,
        learning_rate=1e-3,
        gradient_checkpointing=False,
        use_cpu=not on_gpu,
        bf16=on_gpu,
    ),
    train_dataset=load_dataset("json", data_files=data, split="train"),
)
trainer.train()
trainer.save_model()
