"""Sizes the examples by dry runs."""

import json
import re
import unittest

from program_test import PLAIN, PROGRAMS, REMAT, ProgramTest

RESNET = "train_resnet --data synthetic --image-size 16"
EXAMPLES = (
    f"{RESNET} --batch 32",
    "train_gpt --model gpt2-tiny --data text --batch 16 --context 64",
    "train_unet --model unet-small --image-size 32 --batch 16",
    "train_tree --leaves 16 --width 32 --batch 64",
)


class Sizing(ProgramTest):
    common_flags = f"--device {REMAT} --plan-cache plans --steps 2"

    def setUp(self):
        super().setUp()
        (self.folder / "text").write_text("All work and no play. " * 100)

    def test_a_share_of_the_predicted_peak_gives_the_same_bits(self):
        for example in EXAMPLES:
            with self.subTest(example):
                peak = int(re.search(r"\((\d+) bytes\)", self.run_program(f"{example} --dry-run"))[1])
                self.run_program(f"{example} --save free --stats stats")
                if PLAIN == "cpu" and "tree" not in example:
                    self.assertEqual(json.loads(self.read("stats"))["peak_bytes"], peak)
                self.run_program(f"{example} --budget 80% --save limited --stats stats")
                self.assertEqual(json.loads(self.read("stats"))["budget_bytes"], peak * 8 // 10)
                self.assertEqual(self.read("limited"), self.read("free"))

    def test_a_dry_run_needs_no_gpu_and_trains_nothing(self):
        text = self.run_program(
            "train_gpt --device cuda+remat:9 --budget 50% --dry-run --save weights --profile profile"
        )
        self.assertRegex(text, r"(?s)gpt2, batch 16, bf16.*50% +\d+ +1\.\d+.*smallest budget.*slowdown in 3\.\d+ GiB")
        self.assertGreater(json.loads(self.read("profile"))["total"]["recomputations"], 0)
        self.assertFalse((self.folder / "weights").exists())
        self.assertIn("does not fit in 1.00 MiB", self.run_program(f"{RESNET} --budget 1MiB --dry-run", 1))

    def test_the_largest_batch_trains_and_a_larger_one_does_not(self):
        batches = {}
        for device in (PLAIN, f"{PLAIN}+remat"):
            command = f"{RESNET} --device {device} --budget {'8MiB' if PLAIN == 'cpu' else '256MiB'}"
            batches[device] = int(
                re.search(r"The largest batch in .* is (\d+)", self.run_program(f"{command} --batch max"))[1]
            )
            self.assertIn("holders by module", self.run_program(f"{command} --batch {batches[device] * 5 // 4}", 1))
        self.assertGreater(batches[f"{PLAIN}+remat"], 2 * batches[PLAIN])

    def test_the_largest_batch_stops_at_the_data(self):
        # With no budget it would claim the whole GPU, which other tests are using.
        budget = "" if PLAIN == "cpu" else "--budget 1GiB"
        text = self.run_program(f"train_gpt --model gpt2-tiny --data text --context 64 --batch max {budget}")
        self.assertIn("is 33\n", text)

    def test_bad_flags_are_named(self):
        self.assertIn("needs a budget in bytes", self.run_program(f"{RESNET} --batch max --budget 40%", 1))
        self.assertIn("one sample needs", self.run_program(f"{RESNET} --batch max --budget 1MiB", 1))
        self.assertIn('or max; got "most"', self.run_program(f"{RESNET} --batch most", 1))
        self.assertIn("as in 40%", self.run_program(f"{RESNET} --budget 0%", 1))

    def test_flags_as_people_type_them(self):
        def dry_run(*flags):
            return self.run_command(PROGRAMS / "train_tree", "--leaves", "4", "--width", "8", "--dry-run", *flags)

        self.assertIn("A budget of", dry_run("--budget", " 150 % "))
        self.assertIn("The largest batch", dry_run("--batch", "max ", "--budget", "100000 "))
        self.assertIn("did you mean 64GiB?", dry_run("--conv-workspace", "64"))

    def test_the_other_programs_name_bad_numbers(self):
        step = f"bench_step --device {PLAIN} --model resnet20 --batch 2"
        for command, cause in {
            f"{step} --steps 0": "--steps",
            f"{step} --warmup -1": "--warmup",
            f"{step} --batch 0": "--batch",
            f"{step} --dtype fp8": "no dtype",
            f"{step} --budget 8": "8GiB?",
            f"{step} --budget 50%": "not a share",
            f"{step} --trace absent/trace": "cannot write",
            f"bench_kernels --device {PLAIN} --batch -1": "--batch",
            f"bench_kernels --device {PLAIN} --batch 1000000000": "--batch",
            f"bench_kernels --device {PLAIN} --dtype fp8": "no dtype",
            "train_tree --width 4000000000000000000": "--width",
            "train_gpt --model gpt2-tiny --dropout nan": "--dropout",
        }.items():
            with self.subTest(command):
                program, *flags = command.split()
                self.assertRegex(
                    self.run_command(PROGRAMS / program, *flags, status=1), f"^error: .*{re.escape(cause)}"
                )

    def test_the_kernels_benchmark_counts_the_bytes_of_its_dtype(self):
        text = self.run_command(PROGRAMS / "bench_kernels", "--device", PLAIN, "--batch", "1", "--dtype", "fp32")
        self.assertNotIn("bfloat16", text)
        self.assertIn("| `add` | [512, 1024] float32 | 6 |", text)

    def test_each_phase_is_reported(self):
        text = self.run_program(f"{RESNET} --batch 4 --save weights")
        phases = re.findall(r"(?m)^(.*): [\d.]+ s; device .* peak .*; host .* peak ", text)
        self.assertEqual(phases, ["load", f"move to {PLAIN}+remat", "train", "save"])
        self.assertRegex(text, rf"(?m)^{PLAIN} \(.+\): .* free of ")


if __name__ == "__main__":
    unittest.main()
