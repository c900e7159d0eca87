"""Runs the examples on a user's own files. Their folder is in PROGRAMS, and the device type to test in DEVICE_TYPE."""

import json
import os
import re
import shutil
import struct
import unittest
from pathlib import Path

from program_test import ProgramTest

PROGRAMS = Path(os.environ["PROGRAMS"]).absolute()
IMAGES = Path(__file__).with_name("images")
PLAIN = os.environ.get("DEVICE_TYPE", "cpu")


class Examples(ProgramTest):
    def run_program(self, command, status=0):
        program, *flags = command.split()
        arguments = [PROGRAMS / program, "--device", f"{PLAIN}+remat", "--plan-cache", "plans", *flags]
        return self.run_command(*arguments, status=status)

    def put(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(content, path) if isinstance(content, Path) else path.write_bytes(content)

    def assert_resumes_under_a_budget_to_the_same_bits(self, command, share):
        self.run_program(f"{command} --steps 6 --device {PLAIN} --save unbroken")
        self.run_program(f"{command} --steps 3 --checkpoint run --stats stats.json")
        budget = int(share * json.loads((self.folder / "stats.json").read_text())["peak_bytes"])
        text = self.run_program(f"{command} --steps 6 --checkpoint run --budget {budget} --save resumed")
        self.assertRegex(text, r"recomputations +[1-9]")
        self.assertEqual((self.folder / "resumed").read_bytes(), (self.folder / "unbroken").read_bytes())

    def write_photos(self):
        for split in ("train", "val"):
            for name in ("baseline.jpg", "progressive.jpg", "cmyk.jpg", "alpha.png", "palette.png"):
                self.put(f"photos/{split}/crème brûlée/é {name.upper()}", IMAGES / name)
            for name in ("grey.jpg", "grey_alpha.png", "grey_16_bits.png"):
                self.put(f"photos/{split}/grey/nested/{name}", IMAGES / name)
        self.put("photos/train/grey/really a png.jpeg", IMAGES / "grey_alpha.png")
        self.put("photos/train/grey/cut.jpg", (IMAGES / "baseline.jpg").read_bytes()[:300])
        for stray in ("grey/Thumbs.db", "grey/._grey.jpg", "notes.txt", ".ipynb_checkpoints/a.png", "empty/a.txt"):
            self.put(f"photos/train/{stray}", b"stray")

    def test_resnet_fine_tunes_on_class_folders(self):
        self.write_photos()
        self.run_program("train_resnet --data synthetic --batch 2 --steps 0 --save start")
        text = self.run_program(
            "train_resnet --weights start --data photos --batch max --budget 1GiB --image-size 16 --epochs 40 --lr 0.05"
        )
        self.assertIn("10 images in 2 classes: crème brûlée, grey", text)
        self.assertIn("with a new head", text)
        self.assertEqual(re.findall(r"skipping (.*?):", text), ["photos/train/grey/cut.jpg"])
        self.assertIn("test accuracy 100.00% (8 of 8)", text)
        self.assert_resumes_under_a_budget_to_the_same_bits("train_resnet --weights start --data photos", 0.7)

    def test_resnet_names_what_does_not_fit(self):
        self.write_photos()
        self.run_program("train_resnet --data synthetic --batch 2 --steps 0 --save start")
        self.assertIn("layer", self.run_program("train_resnet --model resnet18 --weights start --data photos", 1))
        self.assertIn("class folders", self.run_program("train_resnet --data photos/train/empty", 1))
        self.assertIn("no GPT-2", self.run_program("train_gpt --weights start", 1))
        for name in "ab":
            self.put(f"junk/{name}/x.jpg", b"junk")
        self.assertIn("none of the 2 images", self.run_program("train_resnet --data junk", 1))

    def test_gpt_learns_text_and_goes_on_from_its_weights(self):
        self.put("text.txt", "\ufeff".encode() + "naïve café, ".encode() * 1500)
        command = "train_gpt --model gpt2-tiny --data text.txt --context 32 --batch 8"
        text = self.run_program(f"{command} --lr 0.003 --save learnt")
        self.assertIn("tokens/s", text)
        loss = re.search(r"test loss ([\d.]+)", text)
        self.assertLess(float(loss[1]), 0.5)
        self.assertIn(
            loss[0], self.run_program("train_gpt --weights learnt --data text.txt --context 32 --batch 8 --epochs 0")
        )
        self.assert_resumes_under_a_budget_to_the_same_bits(f"{command} --batch 16 --dropout 0.1", 0.7)

    def test_gpt_reads_tokens_and_names_bad_ones(self):
        command = "train_gpt --model gpt2-tiny --context 8 --steps 1 --data"
        self.put(
            "good.bin", struct.pack("<2i", 20240520, 1).ljust(1024, b"\xff") + struct.pack("<9H", *range(50248, 50257))
        )
        self.assertIn("step 1/1", self.run_program(f"{command} good.bin"))
        self.put("large.bin", struct.pack("<9H", *range(50249, 50258)))
        self.put("odd.bin", b"abc")
        self.put("short.txt", b"abc")
        for name, cause in {
            "large.bin": "is 50257",
            "odd.bin": "odd",
            "short.txt": "too few",
            "absent": "No such",
        }.items():
            self.assertIn(cause, self.run_program(f"{command} {name}", 1))

    def test_unet_learns_shapes(self):
        command = "train_unet --model unet-small --image-size 32 --batch 8"
        self.assertGreater(float(re.search(r"test mean IoU ([\d.]+)", self.run_program(f"{command} --lr 0.01"))[1]), 50)
        self.assert_resumes_under_a_budget_to_the_same_bits(f"{command} --batch 32", 0.8)

    def test_unet_pairs_images_with_masks(self):
        for name in "ab":
            self.put(f"scans/images/{name}.JPG", IMAGES / "baseline.jpg")
            self.put(f"scans/masks/{name}.png", IMAGES / "mask_palette.png")
        self.put("scans/images/alone.jpg", IMAGES / "baseline.jpg")
        self.put("scans/masks/b.png", IMAGES / "grey_alpha.png")
        text = self.run_program("train_unet --model unet-small --data scans --classes 3 --image-size 32")
        for part in ("alone.jpg: no mask", "b.png: it has the level 120", "step 1/1"):
            self.assertIn(part, text)

    def test_tree_learns_expressions(self):
        text = self.run_program("train_tree --leaves 4 --width 48 --batch 64 --steps 400 --lr 0.01")
        self.assertGreater(float(re.search(r"test accuracy ([\d.]+)", text)[1]), 50)
        self.assert_resumes_under_a_budget_to_the_same_bits("train_tree --leaves 200 --width 32 --batch 64", 0.4)


if __name__ == "__main__":
    unittest.main()
