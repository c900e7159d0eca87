"""Fine-tunes a chat model with LoRA. It is an ordinary program that knows nothing of remat. To give it a budget:

python -m remat --budget 1200MiB --stats examples/pytorch/finetune.py
python -m remat --budget 1200MiB --stats --device cpu examples/pytorch/finetune.py --cpu
"""

import argparse
import random

import peft
import torch
import transformers


def adding_lesson(choices: random.Random) -> list[dict[str, str]]:
    """A chat of several turns, whose length varies as real ones do."""
    chat = []
    for _ in range(choices.randint(2, 5)):
        a, b = choices.randrange(100), choices.randrange(100)
        chat.append({"role": "user", "content": f"What is {a} plus {b}?"})
        chat.append({"role": "assistant", "content": f"Adding {b} to {a} gives {a + b}."})
    return chat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--output", default="adapter", help="the folder to save the adapter in")
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear"))
    choices = random.Random(0)
    chats = [tokenizer.apply_chat_template(adding_lesson(choices), return_dict=True) for _ in range(256)]

    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=5e-4,
        logging_steps=5,
        save_strategy="no",
        use_cpu=options.cpu,
        report_to=[],
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    transformers.Trainer(model, arguments, collator, chats).train()
    model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
