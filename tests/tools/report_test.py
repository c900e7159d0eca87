"""Writes reports with the examples and remat-report, and opens them in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
import unittest
from pathlib import Path

from program_test import PROGRAMS, REMAT, ProgramTest

UNET = Path(__file__).resolve().parents[2] / "benchmarks" / "traces" / "unet.jsonl"
TRAIN = f"train_resnet --device {REMAT} --data synthetic --batch 16 --image-size 16 --plan-cache plans --steps 2"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = (
    "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><!-- /*script*/ &amp; é"
)


class Reports(ProgramTest):
    def read_json(self, name):
        return json.loads((self.folder / name).read_text())

    def use_page(self):
        """What use_page.js sees in report.html."""
        if not BROWSER:
            self.skipTest("NOT CHECKED: there is no Chromium")
        page = (self.folder / "report.html").read_text()
        self.assertNotRegex(page, r"https?:")
        listener = "<script>errors = []; onerror = (message) => errors.push(message);</script>"
        user = f"<script>{Path(__file__).with_name('use_page.js').read_text()}</script>"
        used = self.folder / "used.html"
        used.write_text(page.replace("<body>", "<body>" + listener).replace("</body>", user + "</body>"))
        command = [BROWSER, "--headless", "--no-sandbox", "--disable-background-networking", "--window-size=1400,900"]
        command += [f"--user-data-dir={self.folder / 'browser'}", "--dump-dom", used.as_uri()]
        dom = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout
        seen = json.loads(html.unescape(re.search(r'<pre id="seen">(.*?)</pre>', dom)[1]))
        self.assertEqual(seen["errors"], [])
        return seen

    def test_an_example_draws_its_last_step(self):
        self.run_program(f"{TRAIN} --budget 70% --report report.html --profile profile")
        profile = self.read_json("profile")
        seen = self.use_page()
        self.assertRegex(seen["title"], "resnet20, batch 16")
        self.assertLessEqual({"#0072b2", "#009e73", "#cc79a7", "#56b4e9"}, set(seen["colours"]["arena"]))
        self.assertLessEqual({"#0072b2", "#cc79a7", "#56b4e9", "#d55e00"}, set(seen["colours"]["memory"]))
        self.assertIn("#0072b2", seen["colours"]["slowdown"])
        self.assertEqual(seen["names"], [row["name"] for row in profile["modules"][:50]])
        sizes = sorted(row["requested_bytes"] for row in profile["modules"])
        self.assertEqual(seen["descending"], sizes[::-1][:50])
        self.assertEqual(seen["ascending"], sizes[:50])
        self.assertEqual(seen["filtered"], ["fc"] * 3)
        self.assertRegex(seen["tooltip"], r"(?s) in .*activations: \d")
        self.assertTrue(seen["zooms"])

    def test_the_host_and_its_link_are_drawn_and_timed(self):
        flags = "--budget 3MiB --host-budget 16MiB --report report.html --profile profile --timeline timeline"
        self.run_program(f"{TRAIN} --batch 2 {flags}")
        host = self.read_json("profile")["host"]
        self.assertLessEqual({"#009e73", "#56b4e9", "#d55e00"}, set(self.use_page()["colours"]["host"]))
        events = self.read_json("timeline")["traceEvents"]
        levels = [event["args"]["bytes"] for event in events if event["name"] == "on the host"]
        self.assertEqual(max(levels), host["host_peak_bytes"])
        stalls_us = sum(event["dur"] for event in events if event["name"] == "stalls")
        self.assertGreater(stalls_us, 0)
        self.assertAlmostEqual(stalls_us * 1000 / host["stall_ns"], 1, delta=0.02)

    def test_names_stay_text(self):
        lines = [
            {"event": "header", "format": "remat-trace", "version": 1, "workload": HOSTILE},
            {
                "event": "op",
                "name": HOSTILE,
                "module": HOSTILE,
                "inputs": [],
                "outputs": [{"id": 1, "bytes": 9}],
                "ns": 5000,
            },
        ]
        (self.folder / "trace").write_text("\n".join(map(json.dumps, lines)))
        self.run_program("remat-report trace --timeline timeline")
        self.assertIn(HOSTILE, [event["name"] for event in self.read_json("timeline")["traceEvents"]])
        seen = self.use_page()
        self.assertEqual((seen["title"], seen["names"], seen["images"]), (HOSTILE, [HOSTILE], 0))
        self.assertIn(f"{HOSTILE} in {HOSTILE}", seen["tooltip"])

    def test_a_recorded_trace_keeps_modules_and_kinds(self):
        self.run_program(f"{TRAIN} --trace trace --profile live")
        self.run_program("remat-report trace --profile replayed")

        def account(name):
            rows = self.read_json(name)["modules"]
            return {
                (row["name"], row["pass"]): (row["requested"], row["workspace_bytes"]) for row in rows if row["runs"]
            }

        live, replayed = account("live"), account("replayed")
        self.assertEqual(live["fc", "backward"][0]["gradients"], 4 * (64 * 10 + 10))
        for key in (key for key in live if key[0].startswith("layer")):
            if key[1] == "backward":  # the file gives a sum made in place an output of its own
                del live[key][0]["activations"], replayed[key][0]["activations"]
            self.assertEqual(replayed[key], live[key], key)

    def test_the_timeline_agrees_with_the_tables(self):
        self.run_program(f"remat-report {UNET} --budget 60% --timeline timeline --profile profile")
        total = self.read_json("profile")["total"]
        events = self.read_json("timeline")["traceEvents"]
        tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}

        def on(track):
            return [event for event in events if event["tid"] == tracks[track] and event["ph"] in "Xi"]

        self.assertGreater(total["recomputations"], 0)
        counts = [len(on(track)) for track in ("ops", "recomputations", "evictions")]
        self.assertEqual(counts, [total["runs"], total["recomputations"], total["evictions"]])
        self.assertEqual(max(event["args"]["total"] for event in events if event["ph"] == "C"), total["at_peak_bytes"])
        for first, second in zip(on("ops")[:-1], on("ops")[1:], strict=True):
            self.assertLessEqual(first["ts"] + first["dur"], second["ts"] + 1e-6)

    def test_bad_input_is_named_and_destroys_nothing(self):
        shutil.copy(UNET, self.folder / "trace")
        self.assertIn("would destroy the trace", self.run_program("remat-report trace --output ./trace", 1))
        self.assertIn("smallest budget that works is", self.run_program("remat-report trace --budget 1%", 1))
        self.assertIn("would destroy", self.run_program("remat-report trace --profile report.html", 1))
        self.assertIn("did you mean 8GiB?", self.run_program("remat-report trace --budget 8", 1))
        self.assertIn("no policy", self.run_program("remat-report trace --policy best", 1))
        self.assertIn("cannot read missing", self.run_program("remat-report missing", 1))
        self.assertEqual([path.name for path in self.folder.iterdir()], ["trace"])
        self.assertEqual((self.folder / "trace").read_bytes(), UNET.read_bytes())

    def test_ops_and_recomputations_are_nvtx_ranges(self):
        library = PROGRAMS / "libnvtx_listener.so"
        if not library.exists():
            self.skipTest("NOT CHECKED: this build has no CUDA")
        listening = os.environ | {"NVTX_INJECTION64_PATH": str(library)}
        self.assertNotIn("NVTX", self.run_program(TRAIN, env=listening))
        text = self.run_program(f"{TRAIN} --budget 70%", env=listening | {"REMAT_NVTX": "1"})
        self.assertIn("NVTX push conv2d in layer1.0.conv1\nNVTX pop\n", text)
        self.assertRegex(text, r"NVTX push recompute \w+ in layer")
        self.assertEqual(text.count("NVTX push"), text.count("NVTX pop"))


if __name__ == "__main__":
    unittest.main()
