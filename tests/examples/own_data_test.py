"""Runs the examples on a user's own files."""

import gzip
import json
import re
import shutil
import struct
import unittest
import zlib
from pathlib import Path

from program_test import PLAIN, REMAT, ProgramTest

IMAGES = Path(__file__).resolve().parents[1] / "loaders" / "images"

TINY_GPT = "train_gpt --model gpt2-tiny --context 8 --batch 2"
TINY_UNET = "train_unet --model unet-small --image-size 16 --data scans"


def packed(code, tokens):
    return struct.pack(f"<{len(tokens)}{code}", *tokens)


def grey_png(level, bits=8):
    """40 x 32 pixels of one level, like the pictures in IMAGES."""
    rows = (b"\0" + level.to_bytes(bits // 8, "big") * 40) * 32
    chunks = b"IHDR" + struct.pack(">2I5B", 40, 32, bits, 0, 0, 0, 0), b"IDAT" + zlib.compress(rows, 0), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


class Examples(ProgramTest):
    common_flags = f"--device {REMAT} --plan-cache plans"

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

    def train_gpt_on(self, name, content, flags=""):
        """What one step prints, and the checksum of the weights after it."""
        self.put(name, content)
        text = self.run_program(f"{TINY_GPT} --steps 1 --data {name} --save weights {flags}")
        return text, zlib.crc32(self.read("weights"))

    def test_gpt_reads_tokens_of_any_width_alike(self):
        tokens = [35615, 50256, *range(0, 50000, 1613)]  # the first has gzip's two bytes
        _, expected = self.train_gpt_on("a.bin", packed("H", tokens))
        llama_header = packed("i", [20240801, 7, len(tokens)]).ljust(1024, b"\0")
        for name, content, bits in (
            ("b.bin", packed("i", tokens), 32),
            ("c.bin", packed("q", tokens), 64),
            ("d.bin", llama_header + packed("I", tokens), 32),
            ("e.bin.gz", gzip.compress(packed("q", tokens)), 64),
        ):
            with self.subTest(name):
                text, weights = self.train_gpt_on(name, content)
                self.assertIn(f"33 tokens of {bits} bits", text)
                self.assertEqual(weights, expected)

    def test_gpt_tells_the_width_of_unusual_tokens(self):
        for content, flags, status, part in (
            (packed("H", [0, 1, 2, 3, 3, 0] * 10), "", 0, "60 tokens of 16 bits"),
            (packed("i", [0, 1, 2, 3, 3, 0] * 10), "", 0, "60 tokens of 32 bits"),
            (packed("i", [0] * 100_000 + [700] * 10_000), "", 0, "110000 tokens of 32 bits"),
            (packed("H", [700, 0] * 30), "--format tokens16", 0, "60 tokens of 16 bits"),
            (b"Plain text with the wrong ending.\n", "", 0, "looks like text"),
            (packed("i", [128_000, 700] * 30), "--steps 1", 1, "read as 32 bits, is 128000"),
            (packed("q", [-100, 700] * 30), "--steps 1", 1, "read as 64 bits, is -100"),
            (packed("i", range(60))[:-2], "", 1, "whole 32-bit tokens"),
            (packed("d", range(60)), "", 1, "64-bit floats"),
            (packed("f", range(60)), "", 1, "32-bit floats"),
            (packed("i", [20240801, 8] * 300), "", 1, "version 8"),
            (packed("i", [20240801, 7] * 300), "--format tokens16", 1, "have 32 bits"),
            (b"PK\3\4" * 30, "", 1, "zip file"),
        ):
            with self.subTest(part):
                self.put("a.bin", content)
                self.assertIn(part, self.run_program(f"{TINY_GPT} --steps 0 --data a.bin {flags}", status))

    def test_gpt_unpacks_gzip_and_doubts_what_is_not_utf8(self):
        story = "A naïve café. " * 50
        text, expected = self.train_gpt_on("a.txt", story.encode())
        self.assertNotIn("warning", text)
        zipped = gzip.compress(story[:99].encode("utf-8-sig")) + gzip.compress(story[99:].encode())
        text, weights = self.train_gpt_on("a.txt.gz", zipped)
        self.assertNotIn("warning", text)
        self.assertEqual(weights, expected)
        for encoding, byte in {"utf-16": 0, "utf-16-le": 1, "latin-1": 4}.items():
            self.assertIn(f"not UTF-8 text at byte {byte},", self.train_gpt_on("b.txt", story.encode(encoding))[0])
        for cause, content in {"cut off": zipped[:-9], "damaged": zipped[:-8] + bytes(8)}.items():
            self.put("b.gz", content)
            self.assertIn(cause, self.run_program(f"{TINY_GPT} --data b.gz", 1))

    def assert_notices_the_edit(self, command, name, edited, old_fingerprint):
        original = self.read(name)
        self.run_program(f"{command} --steps 1 --checkpoint run")
        saved = self.read("run")
        self.put(name, edited)
        self.assertIn("has changed", self.run_program(f"{command} --steps 2 --checkpoint run", 1))
        self.assertEqual(self.read("run"), saved)
        self.put(name, original)
        self.assertNotIn("warning", self.run_program(f"{command} --steps 2 --checkpoint run"))
        expected = self.read("run")
        self.put("run", saved)
        self.make_as_first_release("run", old_fingerprint)
        self.assertIn("no checksum", self.run_program(f"{command} --steps 2 --checkpoint run"))
        self.assertEqual(self.read("run"), expected)
        (self.folder / "run").unlink()

    def test_a_checkpoint_notices_edited_data_and_an_old_one_resumes(self):
        text = b"All work and no play. " * 5000
        self.put("text", text)
        self.assert_notices_the_edit(
            f"{TINY_GPT} --data text",
            "text",
            text[:-1] + b"!",
            "110000 tokens that start with hash 7075427543556067330",
        )
        self.put("tokens.bin", packed("H", range(40_000)))
        edited = packed("H", [*range(39_999), 0])
        self.assert_notices_the_edit(
            f"{TINY_GPT} --data tokens.bin",
            "tokens.bin",
            edited,
            "40000 tokens that start with hash 1966267500865490864",
        )
        for name in ("images/a.png", "images/b.png", "masks/a.png", "masks/b.png"):
            self.put(f"scans/{name}", grey_png(1))
        self.assert_notices_the_edit(
            TINY_UNET,
            "scans/masks/b.png",
            grey_png(0),
            "2 images with name hash 12439027660807070633, 16 px, 2 classes",
        )
        resnet = "train_resnet --data scans --image-size 16"
        self.assert_notices_the_edit(
            resnet, "scans/images/b.png", grey_png(0), "4 images with name hash 10126938221098918226, 16 px"
        )

    def test_no_output_replaces_the_data(self):
        self.put("text", b"All work and no play. " * 10)
        self.put("scans/images/a.png", grey_png(1))
        self.put("store/a.png", grey_png(1))
        (self.folder / "scans/masks").symlink_to("../store")
        before = self.files()
        for flag in "stats trace report timeline profile save checkpoint plan-cache".split():
            self.assertIn("would destroy --data text", self.run_program(f"{TINY_GPT} --data text --{flag} ./text", 1))
        self.assertIn("--data scans/masks/a.png", self.run_program(f"{TINY_UNET} --stats store/a.png", 1))
        self.assertEqual(self.files(), before)
        for _ in range(2):
            self.run_program(f"{TINY_UNET} --image-size 32 --stats scans/stats.json --checkpoint scans/images/run")

    def test_unet_trains_on_16_bit_scans_and_past_an_unlabelled_one(self):
        for name, image, mask in (("a", 4092, 2), ("b", 100, 65535)):
            self.put(f"scans/images/{name}.png", grey_png(image, 16))
            self.put(f"scans/masks/{name}.png", grey_png(mask, 16))
        flags = "--classes 3 --batch 1 --image-size 32 --budget 400% --checkpoint run --checkpoint-every 0"
        text = self.run_program(f"{TINY_UNET} {flags}")
        self.assertNotIn("warning", text)
        for part in ("use 12 bits", "loss 0.0000", "step 2/2"):
            self.assertIn(part, text)
        self.assertIn("from 8 to 16", self.run_program(f"{TINY_UNET} --image-bits 17", 1))

    def test_unet_learns_shapes(self):
        command = "train_unet --model unet-small --image-size 32 --batch 8"
        text = self.run_program(f"{command} --lr 0.01 --epochs 3")
        self.assertGreater(float(re.search(r"test mean IoU ([\d.]+)", text)[1]), 60)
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
