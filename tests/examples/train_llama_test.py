#!/usr/bin/env python3
"""Checks the Llama family and train_llama against transformers and peft. Exits with 77 without them."""

import contextlib
import io
import json
import re
import sys
import unittest
from pathlib import Path

try:
    import peft
    import tokenizers
    import torch
    import transformers
    from safetensors.torch import load_file, save_file
except ImportError as error:
    print(f"NOT CHECKED AGAINST TRANSFORMERS: {error}")
    sys.exit(77)

from program_test import PROGRAMS, REMAT, ProgramTest

sys.path.insert(0, str(Path(__file__).parents[2] / "tools"))
import make_tokens

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

SMALL = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 300, "rope_theta": 100.0}
ALTERNATING = {"sliding_window": 5, "head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]}
# As people find them published: in the spelling of transformers 4 or 5, and with defaults left out.
FAMILY = {
    "Llama 2": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}, "pad_token_id": 3},
    "dynamic": {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2}, "max_position_embeddings": 9},
    "Llama 3": {
        "model_type": "llama",
        "rope_scaling": {"rope_type": "llama3", **LLAMA_3},
        "rope_theta": 500.0,
        "head_dim": 16,
        "tie_word_embeddings": True,
    },
    "biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": None},
    "Mistral": {"model_type": "mistral", "sliding_window": 5, "head_dim": None, "rms_norm_eps": 0.01},
    "Mistral with layer types": {"model_type": "mistral", **ALTERNATING},
    "Ministral": {"model_type": "ministral", **ALTERNATING},
    "Qwen 2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "Qwen 3": {"model_type": "qwen3", "rope_parameters": YARN, "sliding_window": 4, "max_window_layers": 0},
}
CHATS = [
    [("user", "What is remat?"), ("assistant", "It trades time for memory.")],
    [("user", "Hi"), ("assistant", "Hello."), ("user", "Two and two?"), ("assistant", "Four.")],
    [("user", "A colour?"), ("assistant", "Blue, like the sea on a calm day in spring.")],
]


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def losses_in(output):
    return [float(loss) for loss in re.findall(r"^step .* loss (\S+)", output, re.MULTILINE)]


class LlamaTest(ProgramTest):
    program = "train_llama"
    common_flags = f"--device {REMAT} --dtype fp32"

    def setUp(self):
        super().setUp()
        torch.manual_seed(0)

    def write_config(self, **settings):
        folder = self.folder / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", **SMALL, **settings}))
        return folder

    def write_model(self, **settings):
        folder = self.write_config(**settings)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 10  # the biases and the norms too
        model.save_pretrained(folder, max_shard_size="40KB")
        return load_model(self.write_config(**settings))

    def run_model(self, source, **inputs):
        save_file({name: tensor.clone() for name, tensor in inputs.items()}, self.folder / "input")
        self.run_command(PROGRAMS / "run_published", "llama", source, self.folder, "--device", REMAT)
        return load_file(self.folder / "output")

    def assert_close(self, actual, expected, limit=1e-4):
        self.assertEqual(actual.shape, expected.shape)
        self.assertLess(float((actual - expected.detach()).norm() / expected.detach().norm()), limit)

    def assert_same_text(self, ours, model, tokens):
        self.assert_close(ours["logits"], model(tokens).logits)
        prompt = {"input_ids": tokens[:1], "attention_mask": torch.ones_like(tokens[:1])}
        made = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, tokens.size(1) :].tolist()
        self.assertEqual(ours["generated"].tolist(), [token for token in made if token != model.config.eos_token_id])


class Family(LlamaTest):
    def test_each_member_agrees_with_transformers(self):
        for name, settings in FAMILY.items():
            with self.subTest(name):
                model = self.write_model(**settings)
                tokens = torch.randint(8, (2, 24))
                targets = torch.randint(61, (2, 24)).masked_fill(tokens == 0, -100)
                positions = torch.tensor([[*range(24)], [*range(7), *range(17)]])
                documents = (positions == 0).cumsum(1)
                ours = self.run_model("model", tokens=tokens, targets=targets, positions=positions, documents=documents)
                logits = model(tokens, position_ids=positions, use_cache=False).logits
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
                loss.backward()
                self.assert_close(ours["loss"], loss)
                for key, parameter in model.named_parameters():
                    torch.testing.assert_close(ours[key], parameter.grad, atol=2e-5, rtol=1e-3)
                self.assert_same_text(ours, model, tokens)
                self.assertTrue(
                    torch.equal(
                        load_model(self.folder / "saved")(tokens).logits,
                        load_model(self.folder / "model")(tokens).logits,
                    )
                )

    def test_what_is_not_supported_is_named(self):
        for settings, cause in (
            ({"model_type": "gemma"}, 'model_type is "gemma"'),
            ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
            ({"rope_scaling": {"type": "longrope"}}, '"longrope", which is not supported'),
            ({"rope_scaling": {**YARN, "mscale": 0.7}}, "mscale is not supported"),
            ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
            ({"quantization_config": {"bits": 4}}, "quantization_config"),
            ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
            ({"hidden_size": "32"}, "hidden_size must be a whole number"),
            ({"vocab_size": None}, "vocab_size must be a whole number from 1 to 1073741824, but is missing"),
        ):
            self.write_config(**settings)
            output = self.run_program("--model model --dry-run", status=1)
            self.assertIn("model/config.json", output)
            self.assertIn(cause, output)
        (self.folder / "model/config.json").write_text("[" * 100_000)
        self.assertIn("nested deeper", self.run_program("--model model", status=1))

    def test_weights_that_do_not_fit_and_unknown_settings_are_named(self):
        self.write_model()
        for settings, cause in (
            ({"num_hidden_layers": 3}, "they lack model.layers.2."),
            ({"num_hidden_layers": 1}, "it has no model.layers.1."),
            ({"intermediate_size": 48}, "has another shape"),
        ):
            self.write_config(**settings)
            self.assertIn(cause, self.run_program("--model model", status=1))
        config = self.write_config(logit_scale=2) / "config.json"
        config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes() + b"\r\n")
        self.assertRegex(self.run_program("--weights model --steps 0"), "warning: .* logit_scale")

    def test_of_several_sets_of_weights_it_takes_the_one_that_transformers_takes(self):
        sharded = self.write_model().state_dict()
        for name, change in ("model.safetensors", 1), ("chosen.safetensors", 2):
            weights = {key: tensor + change for key, tensor in sharded.items()}
            save_file(weights, self.folder / "model" / name, {"format": "pt"})
        for settings, change in ({}, 1), ({"transformers_weights": "chosen.safetensors"}, 2):
            theirs = load_model(self.write_config(**settings)).state_dict()
            self.assertTrue(torch.equal(theirs["lm_head.weight"], sharded["lm_head.weight"] + change))
            output = self.run_program("--model model --steps 0 --save saved")
            torch.testing.assert_close(load_model(self.folder / "saved").state_dict(), theirs, atol=0, rtol=0)
            self.assertEqual("warning: model holds two sets of weights" in output, not settings)
        self.write_config(transformers_weights="../saved/model.safetensors")
        self.assertIn("transformers_weights must be", self.run_program("--model model", status=1))


class Stopping(LlamaTest):
    """A base model, whose EOS is not the token that ends the turns of its chats."""

    CHAT = [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "Blue"}]

    def prepare(self, eos_of_tokenizer="<text_end>", after_turn="\n"):
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = transformers.GPT2Tokenizer(
            vocab={letter: number for number, letter in enumerate(letters)}, merges=[], eos_token=eos_of_tokenizer
        )
        self.tokenizer.add_special_tokens({"extra_special_tokens": ["<text_end>", "<turn_end>"]})
        self.text_end, self.turn_end = self.tokenizer.convert_tokens_to_ids(["<text_end>", "<turn_end>"])
        self.tokenizer.chat_template = (
            "{% for m in messages %}{{ m.role[0] + ':' + m.content + '<turn_end>' + " + repr(after_turn) + " }}"
            "{% endfor %}{{ 'a:' if add_generation_prompt }}"
        )
        self.write_model(vocab_size=len(self.tokenizer), eos_token_id=self.text_end, initializer_range=0.5)
        self.tokenizer.save_pretrained(self.folder / "model")
        (self.folder / "chats.json").write_text(json.dumps([{"messages": self.CHAT}] * 4))
        tokenizer, chats, tokens = (str(self.folder / name) for name in ("model", "chats.json", "chats.tokens"))
        with contextlib.redirect_stdout(io.StringIO()):
            make_tokens.main(["--tokenizer", tokenizer, chats, "--output", tokens])

    def answer_after_training(self, flags=""):
        """What transformers makes of the saved folder. The program's own sample must stop too."""
        line = f"--model model --data chats.tokens --length 20 --steps 150 --lr 1e-2 --sample 20 --save tuned {flags}"
        output = self.run_program(line)
        self.assertIn("The data ends in <turn_end>", output)
        self.assertIn("the model writes:\nBlue\n\n", output)
        prompt = self.tokenizer.apply_chat_template(self.CHAT[:1], add_generation_prompt=True, return_tensors="pt")
        made = load_model(self.folder / "tuned").generate(**prompt, max_new_tokens=20, do_sample=False)
        return self.tokenizer.decode(made[0, prompt["input_ids"].size(1) :])

    def test_a_whole_model_is_saved_with_the_end_of_its_turns(self):
        self.prepare()
        generation = self.folder / "model/generation_config.json"
        generation.write_text(json.dumps({"eos_token_id": self.text_end, "max_length": 99}))
        self.assertEqual(self.answer_after_training(), "Blue<turn_end>")
        ends = [self.text_end, self.turn_end]
        self.assertEqual(json.loads(self.read("tuned/config.json"))["eos_token_id"], ends)
        self.assertEqual(
            json.loads(self.read("tuned/generation_config.json")), {"eos_token_id": ends, "max_length": 99}
        )
        self.assertNotIn("The data ends", self.run_program("--model tuned --data chats.tokens --length 20 --steps 0"))

        # The earlier run's file must not outlast a source that has none.
        generation.unlink()
        self.run_program("--model model --steps 0 --save tuned")
        self.assertEqual(load_model(self.folder / "tuned").generation_config.eos_token_id, self.text_end)

    def test_generation_config_overrides_the_end_tokens_of_config(self):
        self.prepare()
        self.write_config(vocab_size=len(self.tokenizer), eos_token_id=self.turn_end)
        self.assertEqual(self.answer_after_training("--lora 8"), "Blue<turn_end><text_end>")

    def test_an_adapter_learns_to_write_the_end_token_of_its_base(self):
        for tokenizer in ("<text_end>", "\n"), ("<turn_end>", ""):
            with self.subTest(tokenizer):
                self.prepare(*tokenizer)
                self.assertEqual(self.answer_after_training("--lora 8"), "Blue<turn_end><text_end>")


class Training(LlamaTest):
    def setUp(self):
        super().setUp()
        self.write_model()
        (self.folder / "text.bin").write_bytes(torch.randint(61, (1300,), dtype=torch.int16).numpy().tobytes())

    def train(self, flags, **options):
        return self.run_program(f"--model model --data text.bin --length 32 {flags}", **options)

    def test_a_budget_and_a_pause_change_no_bit(self):
        for name, flags in (
            ("model", ""),
            ("adapter_model", "--lora 2"),
            ("adapter_model", "--lora 2 --dtype fp16"),
            ("model", "--dtype bf16 --weight-dtype bf16"),
        ):
            with self.subTest(flags):
                flags += " --batch 8 --accumulate 2"
                self.train(f"{flags} --steps 5 --save {name}.whole")
                self.train(f"{flags} --steps 2 --checkpoint run")
                self.train(f"{flags} --steps 5 --checkpoint run --save {name}.parts --budget 80% --stats stats")
                self.assertGreater(json.loads(self.read("stats"))["recomputations"], 0)
                self.assertEqual(*(self.read(f"{name}.{run}/{name}.safetensors") for run in ("whole", "parts")))
                (self.folder / "run").unlink()
        self.assertEqual(
            transformers.AutoModelForCausalLM.from_pretrained(self.folder / "model.whole").dtype, torch.bfloat16
        )

    def test_a_checkpoint_holds_the_adapters_and_knows_the_rest(self):
        self.assertIn("test loss", self.train("--lora 2 --checkpoint run"))
        held = [name for name in self.read_safetensors("run")[0] if name.startswith("model.")]
        self.assertEqual(len(held), 2 * 7 * 2)
        self.train("--lora 2 --checkpoint run --save resumed")
        starts = ("--checkpoint run", "--weights run --epochs 0", "--weights resumed --epochs 0", "--epochs 0")
        *trained, untrained = (re.search("test loss.*", self.train(f"--lora 2 {start}"))[0] for start in starts)
        self.assertEqual(trained, trained[:1] * 3)
        self.assertNotEqual(trained[0], untrained)
        self.write_model()
        self.assertIn("the frozen weights", self.train("--lora 2 --checkpoint run --epochs 2", status=1))

    def test_an_adapter_from_peft_is_the_same_function_here(self):
        def save_adapter(**settings):
            config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)
            peft.get_peft_model(load_model(self.folder / "model"), config).save_pretrained(self.folder / "theirs")

        save_adapter(target_modules=["q_proj", "down_proj"])
        flags = "--weights theirs --lora 3 --lora-alpha 5 --steps 0"
        self.train(f"{flags} --save ours")
        tokens = torch.randint(61, (1, 9))
        self.assert_close(*(load_model(self.folder / name)(tokens).logits.detach() for name in ("ours", "theirs")))
        self.assertIn("needs --lora 3 --lora-alpha 5", self.train("--weights theirs --lora 3", status=1))
        self.assertIn("would destroy", self.train(f"{flags} --save theirs", status=1))
        self.assertIn("its model as --model", self.run_program("--weights theirs", status=1))
        for settings, cause in ({"use_rslora": True}, "use_rslora"), ({"modules_to_save": ["lm_head"]}, "lm_head"):
            save_adapter(**settings)
            self.assertIn(cause, self.train(flags, status=1))

    def test_mistakes_are_refused_and_lose_nothing(self):
        (self.folder / "book.txt").write_text("words " * 100)
        before = self.files()
        for flags, cause in (
            ("--save model", "a model in shards"),
            ("--stats model/model.safetensors.index.json", "would destroy"),
            ("--lora 2 --save model", "holds a whole model"),
            ("--stats model/config.json", "would destroy"),
            ("--save text.bin", "cannot make the folder"),
            ("--data book.txt", "make_tokens.py"),
            ("--sample 5", "make_tokens.py"),
            ("--accumulate 100", "--accumulate"),
            ("--weight-dtype bf16", "--dtype bf16"),
            ("--model llama-2b", "there is no folder llama-2b"),
        ):
            self.assertIn(cause, self.train(flags, status=1))
        self.assertEqual(self.files(), before)

    def test_a_named_shape_needs_no_files(self):
        first, *_, last = losses_in(self.run_program("--model llama-tiny --length 16 --steps 12 --save tiny"))
        self.assertLess(last, first - 1)
        self.assertEqual(load_model(self.folder / "tiny").config.hidden_size, 128)


class SmolLM2(LlamaTest):
    def test_logits_and_lora_agree_with_transformers_and_peft(self):
        names = "config.json generation_config.json tokenizer_config.json tokenizer.json model.safetensors".split()
        source = str(self.download("HuggingFaceTB/SmolLM2-135M-Instruct", *names))
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        model = load_model(source)
        tokens = torch.tensor([tokenizer.encode("The capital of France is")])
        self.assert_same_text(self.run_model(source, tokens=tokens), model, tokens)

        # A short system turn, in place of the template's long one, lets two chats share a row.
        chats = [[{"role": role, "content": text} for role, text in [("system", "Help."), *chat]] for chat in CHATS]
        (self.folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
        with contextlib.redirect_stdout(io.StringIO()):
            make_tokens.main(
                ["--tokenizer", source, str(self.folder / "chats.jsonl"), "--output", str(self.folder / "chats.bin")]
            )
        flags = f"--model {source} --data chats.bin --length 72 --lora 4 --batch 1 --accumulate 2 --lr 1e-2"
        self.assertIn("make 2 samples", self.run_program(f"{flags} --steps 0 --save start"))
        output = self.run_program(f"{flags} --steps 3 --save end --sample 12 --budget 570MiB --stats stats")
        self.assertGreater(json.loads(self.read("stats"))["recomputations"], 0)

        self.assertIn(
            "the model writes",
            self.run_program("--model llama-tiny --data chats.bin --length 72 --sample 2 --temperature 1"),
        )
        self.write_model()
        self.assertIn(
            "49152 tokens, but the model has 61", self.run_program("--model model --data chats.bin", status=1)
        )

        # Each step sees every chat, so peft can take them unpacked.
        batch = tokenizer(
            [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats], padding=True, return_tensors="pt"
        )
        labels = torch.full_like(batch.input_ids, -100)
        for row, chat in enumerate(chats):
            text = tokenizer.apply_chat_template(chat, tokenize=False)
            for answer in re.finditer(r"(?<=assistant\n).*?<\|im_end\|>", text):
                first, last = (batch.char_to_token(row, at) for at in (answer.start(), answer.end() - 1))
                labels[row, first : last + 1] = batch.input_ids[row, first : last + 1]
        peer = peft.PeftModel.from_pretrained(model, self.folder / "start", is_trainable=True)
        trained = [parameter for parameter in peer.parameters() if parameter.requires_grad]
        adam = torch.optim.AdamW(trained, weight_decay=0)
        losses = []
        for step in range(3):
            adam.param_groups[0]["lr"] = 1e-2 * (step + 1) / 10 * 0.75 ** (step / 2000)
            loss = peer(**batch, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1)
            adam.step()
            adam.zero_grad()
            losses.append(loss.item())
        print(f"losses: ours {losses_in(output)}, peft's {losses}")
        self.assertLess(losses[2], losses[0] - 0.2)
        self.assertAlmostEqual(losses_in(output)[0], losses[0], delta=3e-4)
        self.assertAlmostEqual(losses_in(output)[-1], losses[2], delta=2e-3)

        ours = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "end", dtype=torch.float32)
        self.assert_close(ours(tokens).logits, peer(tokens).logits, 1e-3)
        given, written = re.search("Given:\n(.*)\nthe model writes:\n(.*?)\n\n", output, re.DOTALL).groups()
        self.assertTrue(given.endswith("<|im_start|>assistant\n"), given)
        prompt = tokenizer(given, return_tensors="pt")
        made = ours.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt.input_ids.size(1) :]
        self.assertEqual(written, tokenizer.decode(made, skip_special_tokens=True))


if __name__ == "__main__":
    unittest.main()
