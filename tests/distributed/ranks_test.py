"""Runs the library's tests of ranks, and the examples, under mpirun. On a GPU the ranks may share one card."""

import array
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
import unittest
from pathlib import Path

from program_test import PLAIN, PROGRAMS, REMAT, ProgramTest

GPT = "train_gpt --model gpt2-tiny --context 16 --data text --dtype fp32"
# The first two are for containers. Ranks on one machine start sooner with fewer transports.
LAUNCHER_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "NCCL_SOCKET_IFNAME": "lo",
}


@unittest.skipUnless(shutil.which("mpirun"), "NOT CHECKED: there is no mpirun")
class Ranks(ProgramTest):
    common_flags = f"--device {REMAT}"

    def setUp(self):
        super().setUp()
        words = random.Random(0).choices(["memory ", "budget ", "rank ", "tensor\n"], k=600)
        (self.folder / "text").write_text("".join(words))
        self.environment = os.environ | LAUNCHER_SETTINGS | {"DEVICE_TYPE": PLAIN}

    def mpirun(self, commands):
        """One command for each rank."""
        parts = [part for command in commands for part in [":", "-np", "1", *map(str, command)]]
        return ["mpirun", "--oversubscribe", "--bind-to", "none", *parts[1:]]

    def run_ranks(self, *lines, status=0):
        command = self.mpirun(map(self.command, lines))
        return self.run_command(*command, status=status, env=self.environment, timeout=200)

    def run_library_tests(self, ranks, *flags, status=0):
        command = self.mpirun([[PROGRAMS / "rank_tests", "--gtest_color=no", *flags]] * ranks)
        return self.run_command(*command, status=status, env=self.environment, timeout=300)

    def assert_one_error(self, output, pattern):
        (message,) = re.findall(r"^error: .*", output, re.MULTILINE)
        self.assertRegex(message, pattern)

    def assert_near(self, name, other):
        ours, theirs = (array.array("f", self.read_safetensors(each)[1]) for each in (name, other))
        self.assertLess(max(abs(a - b) for a, b in zip(ours, theirs, strict=True)), 2e-5)

    def test_the_library_on_two_ranks(self):
        self.assertEqual(len(re.findall(r"PASSED  \] [1-9]", self.run_library_tests(2))), 2)

    def test_the_library_on_four_ranks(self):
        self.assertEqual(len(re.findall(r"PASSED  \] [1-9]", self.run_library_tests(4))), 4)

    def test_two_ranks_train_and_test_as_one_with_twice_the_batch(self):
        for line in (
            f"{GPT} --lr 1e-4",
            "train_llama --model llama-tiny --length 16 --data text --dtype fp32 --lr 1e-4",
        ):
            with self.subTest(line):
                alone = self.run_program(f"{line} --batch 48 --save alone")
                together = self.run_ranks(*[f"{line} --batch 24 --save together"] * 2)
                self.assertEqual(together.count("Training"), 1)
                self.assertIn("batch 24 on each of 2 ranks", together)
                for pattern in (r"step +1/\d+ +loss ([\d.]+)", r"test loss ([\d.]+)"):
                    (ours,), (theirs,) = re.findall(pattern, together), re.findall(pattern, alone)
                    self.assertAlmostEqual(float(ours), float(theirs), delta=2e-4)
                if "gpt" in line:
                    self.assert_near("together", "alone")
                    (self.folder / "alone").unlink(), (self.folder / "together").unlink()

    def test_a_checkpoint_resumes_on_another_number_of_ranks(self):
        self.run_program(f"{GPT} --batch 8 --steps 6 --save alone")
        line = f"{GPT} --checkpoint run --shard-optimizer"
        self.run_ranks(*[f"{line} --batch 4 --steps 2"] * 2)
        self.assertIn("after step 2", self.run_ranks(*[f"{line} --batch 2 --steps 4"] * 4))
        self.assertIn("after step 4", self.run_program(f"{line} --batch 8 --steps 6 --save resumed"))
        self.assert_near("resumed", "alone")

    def test_budgets_may_differ_and_convolutions_agree(self):
        line = f"train_resnet --model resnet20 --data synthetic --batch 16 --steps {12 if PLAIN == 'cuda' else 3}"
        self.run_ranks(*[f"{line} --save roomy --stats roomy.json --plan-cache plans{rank}" for rank in range(2)])
        budgets = enumerate(["--budget 70%", "--budget 90% --policy lru"])
        self.run_ranks(*[f"{line} --save tight --stats stats --plan-cache plans{i} {flags}" for i, flags in budgets])
        self.assertEqual(self.read("tight"), self.read("roomy"))
        self.assertGreater(json.loads(self.read("stats"))["recomputations"], 0)
        if PLAIN == "cuda":
            self.assertGreater(json.loads(self.read("roomy.json"))["graphed_launches"], 0)
            searches = ([json.loads(text) for text in self.read(f"plans{i}").splitlines()[1:]] for i in range(2))
            first, second = ({search["problem"]: search for search in each} for each in searches)
            self.assertGreater(len(first), 10)
            self.assertEqual(first, second)

    def test_the_other_examples_test_over_all_ranks(self):
        self.assertIn(
            f" of {16 * 4 * 2})", self.run_ranks(*["train_tree --width 8 --leaves 3 --batch 4 --steps 3"] * 2)
        )
        line = "train_unet --model unet-small --image-size 16 --epochs 0 --batch 7 --dtype fp32"
        results = (
            re.findall(r"test mean IoU.*", text) for text in (self.run_ranks(line, line), self.run_program(line))
        )
        self.assertEqual(*results)

    def test_a_rank_that_runs_out_of_memory_ends_the_job(self):
        line = f"{GPT} --batch 4 --steps 100000"
        self.assert_one_error(
            self.run_ranks(line, f"{line} --budget 8MiB", status=1), "rank 1 of 2: .* is out of memory"
        )

    def test_ranks_that_fail_alike_give_one_message(self):
        self.assert_one_error(
            self.run_ranks(*[f"{GPT} --batch 100"] * 3, status=1), "100 on each of 3 ranks is more than"
        )

    def test_a_rank_that_ends_early_ends_the_job(self):
        flags = ["--gtest_also_run_disabled_tests", "--gtest_filter=*OneRankEndsEarly"]
        self.assert_one_error(self.run_library_tests(2, *flags, status=1), "rank 0 of 2: it waits for rank 1")

    def test_a_rank_that_hangs_or_freezes_ends_the_job_after_the_timeout(self):
        for way in ("Hangs", "Freezes"):
            flags = ["--gtest_also_run_disabled_tests", f"--gtest_filter=*OneRank{way}", 3]
            output = self.run_library_tests(3, *flags, status=1)
            self.assert_one_error(output, "rank 2 of 3: it has waited 3 s for rank 1")

    def test_a_rank_may_work_on_after_the_last_collective(self):
        flags = ["--gtest_also_run_disabled_tests", "--gtest_filter=*OneRankWorksOnAlone", 3]
        self.assertEqual(self.run_library_tests(2, *flags).count("PASSED  ] 1"), 2)

    def test_tasks_of_srun_that_mpi_cannot_join_are_refused(self):
        self.assertIn("--mpi=pmix", self.run_program(GPT, status=1, env=os.environ | {"SLURM_STEP_NUM_TASKS": "2"}))

    def test_processes_that_mpi_cannot_join_are_refused_and_write_nothing(self):
        mpi = self.run_command("mpirun", "--version")
        launchers = [({"LOCAL_RANK": "0", "WORLD_SIZE": "4"}, "WORLD_SIZE .* at least 4 processes")]
        if "Open MPI" in mpi:  # which knows none of these
            launchers += [
                ({"PMI_RANK": "0", "PMI_SIZE": "3"}, "PMI_SIZE .* at least 3 processes, but Open MPI .* finds only 1"),
                ({"PMI_RANK": "2"}, "PMI_RANK .* at least 3 processes"),
                ({"MV2_COMM_WORLD_SIZE": "2"}, "MV2_COMM_WORLD_SIZE .* at least 2 processes"),
                ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"}, "PALS_LOCAL_SIZE .* at least 2 processes"),
            ]
        for variables, message in launchers:
            with self.subTest(variables):
                output = self.run_program(f"{GPT} --steps 1 --save weights", status=1, env=self.environment | variables)
                self.assert_one_error(output, message)
                self.assertFalse((self.folder / "weights").exists())

    def test_a_launcher_of_one_process_is_no_fault(self):
        line = f"{GPT} --steps 1"
        for variables in (
            {"PMI_RANK": "0", "PMI_SIZE": "1"},
            {"LOCAL_RANK": "0", "WORLD_SIZE": "1"},
            {"WORLD_SIZE": "2"},
        ):
            self.assertIn("Training", self.run_program(line, env=self.environment | variables))
        # Each of srun's tasks may run an mpirun of its own.
        self.environment["SLURM_STEP_NUM_TASKS"] = "2"
        self.assertIn("Training", self.run_ranks(line))

    def signal_the_last_rank(self, number):
        """Returns what the job printed after that. It has saved at each step, and must end within 30 seconds."""
        line = f"{GPT} --batch 2 --checkpoint run --checkpoint-every 0 --shard-optimizer"
        command = self.mpirun([self.command(f"{line} --steps 100000")] * 2)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=self.folder, env=self.environment, **pipes) as job:
            try:
                while not (self.folder / "run").exists() and job.poll() is None:
                    time.sleep(0.05)
                children = [
                    pid
                    for tasks in Path(f"/proc/{job.pid}/task").glob("*/children")
                    for pid in tasks.read_text().split()
                ]
                (last,) = (pid for pid in children if b"COMM_WORLD_RANK=1" in Path(f"/proc/{pid}/environ").read_bytes())
                os.kill(int(last), number)
                output = job.communicate(timeout=30)[0]
            finally:
                job.terminate()
        self.assertNotEqual(job.returncode, 0)
        self.assertIn("Resumed from run", self.run_program(f"{line} --steps 1"))
        return output

    def test_a_killed_rank_ends_the_job_and_leaves_the_checkpoint(self):
        output = self.signal_the_last_rank(signal.SIGKILL)
        self.assertRegex(output, r"rank 1 .* signal 9")
        self.assertNotIn("error: rank 0", output)

    def test_a_request_to_stop_one_rank_stops_all_after_the_same_step(self):
        self.assertRegex(self.signal_the_last_rank(signal.SIGTERM), r"(?s)Stopped after step.*Saved the checkpoint")


if __name__ == "__main__":
    unittest.main()
