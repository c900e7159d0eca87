"""Runs train_resnet as a user would. Its path is in TRAIN_RESNET, and the device type to test in DEVICE_TYPE."""

import gzip
import json
import os
import random
import resource
import signal
import struct
import subprocess
import time
import unittest

from program_test import ProgramTest

PROGRAM = os.path.abspath(os.environ["TRAIN_RESNET"])
PLAIN = os.environ.get("DEVICE_TYPE", "cpu")
REMAT = PLAIN + "+remat"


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
    def setUp(self):
        super().setUp()
        write_data(self.folder / "data")

    def command(self, flags):
        return [PROGRAM, "--data", "data", "--batch", "32", "--device", REMAT, *flags.split()]

    def run_program(self, flags, status=0, **options):
        return self.run_command(*self.command(flags), status=status, **options)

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

    def test_mistakes_name_their_cause(self):
        (self.folder / "junk").write_text("not a checkpoint")
        for flags, cause in {
            "--device gpu": "cpu, cuda, cpu+remat, cuda+remat",
            "--budget lots": "2GiB, 2 GB, 1.5g, 512M",
            "--budget 500K": "out of memory",
            "--model vgg": "resnet1202",
            "--dtype fp16": "bf16",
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
