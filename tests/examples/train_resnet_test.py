"""Runs train_resnet as a user would."""

import gzip
import json
import math
import os
import random
import resource
import signal
import struct
import subprocess
import time
import unittest

from program_test import PLAIN, REMAT, ProgramTest


def write_data(folder):
    """Two classes, dark and bright, of 12 x 12 images. One split is gzipped."""
    noise = random.Random(0)
    folder.mkdir()
    for prefix, count, opener, suffix in (("train", 256, gzip.open, ".gz"), ("t10k", 50, open, "")):
        labels = bytes(i % 2 for i in range(count))
        pixels = bytes(150 * label + noise.randrange(100) for label in labels for _ in range(144))
        with opener(folder / f"{prefix}-images-idx3-ubyte{suffix}", "wb") as file:
            file.write(struct.pack(">4I", 0x803, count, 12, 12) + pixels)
        with opener(folder / f"{prefix}-labels-idx1-ubyte{suffix}", "wb") as file:
            file.write(struct.pack(">2I", 0x801, count) + labels)


class TrainResNet(ProgramTest):
    program = "train_resnet"
    common_flags = f"--data data --batch 32 --device {REMAT}"

    def setUp(self):
        super().setUp()
        write_data(self.folder / "data")

    def start(self, flags):
        process = subprocess.Popen(self.command(flags), cwd=self.folder, stdout=subprocess.PIPE, text=True)
        self.addCleanup(process.stdout.close)
        self.addCleanup(process.kill)
        self.assertTrue(any(line.startswith("step") for line in process.stdout))
        return process

    def test_help_lists_the_flags(self):
        text = self.run_program("--help")
        for flag in "model device budget batch steps epochs dtype seed data save stats checkpoint".split():
            self.assertIn(f"--{flag} ", text)

    def test_learns_and_reports(self):
        text = self.run_program("--epochs 5 --budget 5M --dtype fp32 --stats stats.json")
        self.assertRegex(text, r"step 40/40 +loss [\d.]+ +[\d.]+ images/s +peak memory")
        self.assertRegex(text, r"test accuracy (100|9\d)\.")
        self.assertRegex(text, r"op +evictions +evicted +recomputations +recompute time")
        stats = json.loads(self.read("stats.json"))
        self.assertEqual((stats["format"], stats["version"], stats["budget_bytes"]), ("remat-stats", 1, 5 << 20))
        self.assertLessEqual(stats["peak_bytes"], stats["budget_bytes"])
        for total in ("evictions", "evicted_bytes", "recomputations", "recompute_ns", "compute_ns"):
            self.assertGreater(stats[total], 0)
            self.assertEqual(stats[total], sum(op[total] for op in stats["ops"]))

    def test_resumes_to_the_same_bits_under_another_budget(self):
        for data in ("", "--data synthetic --image-size 12"):
            self.run_program(f"{data} --steps 11 --device {PLAIN} --save unbroken")
            self.run_program(f"{data} --steps 5 --checkpoint run --budget 6M")
            self.assertIn(
                "after step 5", self.run_program(f"{data} --steps 11 --checkpoint run --budget 5M --save resumed")
            )
            self.assertEqual(self.read("resumed"), self.read("unbroken"))
            self.assertIn('--batch "32"', self.run_program(f"{data} --checkpoint run --batch 16", status=1))
            (self.folder / "run").unlink()

    def test_the_number_of_threads_has_no_say_in_the_bits(self):
        for threads in ("1", "3"):
            self.run_program(f"--device cpu --steps 2 --save {threads}", env=os.environ | {"OMP_NUM_THREADS": threads})
        self.assertEqual(self.read("1"), self.read("3"))

    def test_ctrl_c_saves_and_prints_the_statistics(self):
        process = self.start("--steps 100000 --checkpoint run")
        process.send_signal(signal.SIGINT)
        text = process.stdout.read()
        self.assertEqual(process.wait(), 130)
        self.assertIn("recompute time", text)
        steps = int(text.split("Stopped after step ")[1].split()[0]) + 2
        self.run_program(f"--steps {steps} --checkpoint run --save resumed")
        self.run_program(f"--steps {steps} --save unbroken")
        self.assertEqual(self.read("resumed"), self.read("unbroken"))

    def test_a_kill_or_a_full_disk_leaves_the_last_good_checkpoint(self):
        self.run_program("--steps 1 --batch 2 --checkpoint run")
        for delay in (0.01, 0.03, 0.07):
            process = self.start("--steps 100000 --batch 2 --checkpoint run --checkpoint-every 0")
            time.sleep(delay)
            process.kill()
            process.wait()
        good = self.read("run")
        self.assertIn("Resumed", self.run_program("--steps 1 --batch 2 --checkpoint run"))

        def little_room():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

        flags = "--steps 100000 --batch 2 --checkpoint run --checkpoint-every 0"
        self.assertIn("cannot write run", self.run_program(flags, status=1, preexec_fn=little_room))
        self.assertEqual(self.read("run"), good)

    def test_a_diverged_run_keeps_the_last_good_files(self):
        self.run_program("--lr 1e9 --steps 0 --checkpoint run --save weights")
        before = self.files()
        for ending in ("--steps 8", "--steps 100000"):
            text = self.run_program(f"--lr 1e9 --checkpoint run --save weights {ending}", status=1)
            self.assertRegex(text, "diverged: .* is not finite .* run still holds step 0")
            self.assertEqual(self.files(), before)
        self.assertIn(
            "diverged", self.run_program("--lr 1e9 --steps 8 --checkpoint run --checkpoint-every 0", status=1)
        )
        _, data = self.read_safetensors("run")
        self.assertTrue(all(math.isfinite(value) for (value,) in struct.iter_unpack("<f", data)))

    def test_weights_that_are_not_finite_are_neither_saved_nor_trained(self):
        self.run_program("--steps 0 --save weights")

        def write_with(name, value):
            header, data = self.read_safetensors("weights")
            struct.pack_into("<f", data, header[name]["data_offsets"][0], value)
            self.write_safetensors("start", header, data)

        write_with("bn1.running_var", math.inf)
        self.assertIn("start: bn1.running_var is not finite", self.run_program("--weights start", status=1))
        # The one loss is finite, and weight decay then makes this weight overflow.
        write_with("fc.bias", -1e30)
        before = self.files()
        for flags in (
            "--steps 1 --save weights",
            "--steps 1 --checkpoint run",
            "--steps 9 --checkpoint run --checkpoint-every 0",
            "--steps 9 --checkpoint run --time-limit 1e-9",
        ):
            text = self.run_program(f"--weights start --lr 1e20 {flags}", status=1)
            self.assertIn("fc.bias is not finite at step 1", text)
            self.assertEqual(self.files(), before)

    def test_a_checkpoint_notices_other_labels_and_an_old_one_resumes(self):
        self.run_program("--steps 1 --checkpoint run")
        self.make_as_first_release("run", "256 images with pixel sum 4588092")
        self.assertIn("Resumed", self.run_program("--steps 2 --checkpoint run"))
        labels = self.folder / "data/train-labels-idx1-ubyte.gz"
        labels.write_bytes(gzip.compress(gzip.decompress(labels.read_bytes())[:-1] + b"\0"))
        self.assertIn("has changed", self.run_program("--steps 3 --checkpoint run", status=1))

    def test_no_output_replaces_an_input_or_another_output(self):
        for name in ("single", "sharded"):
            (self.folder / name).mkdir()
        self.run_program("--steps 1 --checkpoint run --save single/model.safetensors")
        header, data = self.read_safetensors("single/model.safetensors")
        self.write_safetensors("sharded/part", header, data)
        index = {"weight_map": {name: "part" for name in header if name != "__metadata__"}}
        (self.folder / "sharded/model.safetensors.index.json").write_text(json.dumps(index))
        for name, target in {"link": "run", "dangling": "new", "here": "."}.items():
            (self.folder / name).symlink_to(target)
        os.link(self.folder / "run", self.folder / "hard")
        before = self.files()
        for flags in (
            "--checkpoint run --save run",
            "--checkpoint run --stats link",
            "--checkpoint run --trace hard",
            "--checkpoint run --plan-cache run",
            "--checkpoint new --save dangling",
            "--report new --profile here/data/../new",
            f"--timeline new --stats {self.folder}/new",
            "--weights run --save run",
            "--weights single --stats single/model.safetensors",
            "--weights sharded --save sharded/part",
            "--weights sharded --save sharded/model.safetensors.index.json",
            "--stats data/train-labels-idx1-ubyte.gz",
        ):
            with self.subTest(flags):
                self.assertRegex(self.run_program(f"--steps 2 {flags}", status=1), "^error: .* would destroy")
                self.assertEqual(self.files(), before)
        for flags in (
            "--weights single --save single/model.safetensors",
            "--weights sharded --save sharded/tuned.safetensors",
            "--weights run --lr 0.1 --checkpoint run",
            "--stats /dev/null --profile /dev/null --trace /dev/stdout --timeline /dev/stdout",
        ):
            with self.subTest(flags):
                self.run_program(f"--steps 2 {flags}")

    def test_mistakes_name_their_cause(self):
        (self.folder / "junk").write_text("not a checkpoint")
        for flags, cause in {
            "--device gpu": "cpu, cuda, cpu+remat, cuda+remat",
            "--budget lots": "2GiB, 2 GB, 1.5g, 512M",
            "--budget 500K": "out of memory",
            "--budget 8": "did you mean 8GiB?",
            "--budget 1.5": "did you mean 1.5GiB?",
            "--budget 4000": "did you mean 4000MiB?",
            "--budget 4000 --dry-run": "did you mean 4000MiB?",
            "--budget 0": "leave the flag out",
            "--lr inf": "--lr",
            "--lr nan": "--lr",
            "--lr 1e39": "--lr",
            "--lr -1": "--lr",
            "--time-limit nan": "--time-limit",
            "--time-limit -1": "--time-limit",
            "--checkpoint-every nan": "--checkpoint-every",
            "--checkpoint-every -1": "--checkpoint-every",
            "--batch 9000000000000000000": "--batch must",
            "--model vgg": "resnet1202",
            "--dtype fp8": "bf16",
            "--batch 0": "--batch",
            "--batch 1000": "256 training images",
            "--steps 1 --epochs 1": "not both",
            "--data absent": "absent",
            "--save absent/weights": "absent/weights",
            "--checkpoint junk": "cannot load junk",
            "--bach 3": "bach",
            "stray": "stray",
        }.items():
            with self.subTest(flags):
                text = self.run_program(flags, status=1)
                self.assertIn(cause, text)
                self.assertNotIn("loss", text)
        self.assertEqual(self.read("junk"), b"not a checkpoint")


if __name__ == "__main__":
    unittest.main()
