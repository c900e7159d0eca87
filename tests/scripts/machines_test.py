"""What the scripts and CMake decide on invented machines."""

import os
import shutil
import unittest
from pathlib import Path

from program_test import ProgramTest

ROOT = Path(__file__).resolve().parents[2]
CMAKE = os.environ.get("CMAKE", "cmake")
TARGETS = {
    "12.6": "sm_50 sm_61 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90",
    "13.2": "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120",
}


class MachineTest(ProgramTest):
    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def write_program(self, name, script):
        path = self.write(name, f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def run_on_machine(self, *command, status=0):
        """The programs in bin/ stand before the real ones. CMake's line breaks are undone."""
        environment = os.environ | {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", "CUDNN_ROOT": "anywhere"}
        for name in ("CUDAARCHS", "CMAKE_ARGS"):
            environment.pop(name, None)
        return " ".join(self.run_command(*command, status=status, env=environment).split())


class InstallDeps(MachineTest):
    def install(self, driver, card, toolkit=None):
        """Returns whether a toolkit was fetched, and what was said."""
        shutil.copytree(ROOT / "scripts", self.folder / "scripts", dirs_exist_ok=True)
        self.write_program("scripts/fetch-cuda", 'mkdir -p "$1" && touch "$1/fetched"')
        self.write_program("bin/apt-get", "exit 1")
        self.write_program("bin/dpkg-query", "printf installed")
        self.write_program("bin/cmake", "echo cmake version 3.25.1")
        self.write_program("bin/nvcc", f"echo 'Cuda compilation tools, release {toolkit}, V0'" if toolkit else "exit 1")
        answers = f'case $1 in *driver_version) echo "{driver}";; *) echo "{card}";; esac'
        self.write_program("bin/nvidia-smi", answers if driver else "echo 'NVML library version: 580.95'; exit 18")
        mark = self.folder / ".deps/cuda/fetched"
        text = self.run_on_machine("scripts/install-deps")
        fetched = mark.exists()
        if fetched:
            shutil.rmtree(mark.parent)
        return fetched, text

    def test_fetches_where_there_is_no_toolkit_for_the_card(self):
        for card, toolkit in (("7.5", None), ("9.0", "11.5"), ("12.0", "12.6"), ("7.0\n8.6", None)):
            self.assertTrue(self.install("580.95.05", card, toolkit)[0], card)

    def test_leaves_alone_a_machine_with_a_toolkit_or_no_working_gpu(self):
        for machine in (("580.95.05", "7.0", "12.9"), ("550.54", "8.0", "12.5"), (None, None)):
            self.assertEqual(self.install(*machine), (False, ""))

    def test_says_why_a_gpu_goes_unused(self):
        for driver, card, reason in (
            ("580.95.05", "7.0", "install a CUDA 12"),
            ("580.95.05", "6.1", "needs 7.0 or later"),
            ("570.86", "8.9", "driver 570.86 is too old"),
        ):
            fetched, text = self.install(driver, card)
            self.assertFalse(fetched)
            self.assertRegex(text, f"Building for the CPU.*{reason}")

    def test_keeps_a_toolkit_that_it_has_fetched(self):
        kept = self.write(".deps/cuda/lib/libnvrtc-builtins.so.13.2", "")
        self.assertFalse(self.install("580.95.05", "9.0")[0])
        self.assertTrue(kept.exists())


class Demo(MachineTest):
    def run_demo(self, nvidia_smi):
        """Returns CMake's command lines, and the program's."""
        shutil.copytree(ROOT / "scripts", self.folder / "scripts")
        self.write_program("scripts/install-deps", "")
        self.write_program("bin/nvidia-smi", nvidia_smi)
        self.write_program("bin/cmake", 'echo "cmake $*"')
        self.write_program("build/bin/train_resnet", 'echo "default build $*"')
        self.write_program("build-demo/bin/train_resnet", 'echo "CPU build $*"; [ "$2" != cuda ]')
        return self.run_on_machine("scripts/demo")

    def test_compiles_no_cuda_without_a_gpu(self):
        self.assertRegex(self.run_demo("exit 9"), r"-B build-demo .*-DREMAT_CUDA=OFF .*CPU build --device cpu\+remat")

    def test_uses_the_default_build_on_a_gpu(self):
        text = self.run_demo("echo GPU 0")
        self.assertRegex(text, r"-B build .*default build --device cuda\+remat")
        self.assertNotIn("REMAT_CUDA=OFF", text)


class CudaChoices(MachineTest):
    def call(self, code):
        script = f'cmake_minimum_required(VERSION 3.25)\ninclude("{ROOT}/cmake/CudaChoices.cmake")\n{code}\n'
        return self.run_on_machine(CMAKE, "-P", self.write("call.cmake", script))

    def choose(self, cards, cuda, cudnn="9.19"):
        facts = f'"{cards}" "{TARGETS[cuda]}" {cuda} {cudnn}'
        return self.call(f'remat_choose_architectures(chosen why {facts})\nmessage("[${{chosen}}] ${{why}}")')

    def test_compiles_for_the_cards_that_are_there(self):
        self.assertEqual(self.choose("7.5\n12.0\n7.5\n", "13.2"), "[75;120]")
        self.assertEqual(self.choose("7.0\n", "12.6", "9.10"), "[70]")
        for no_card in ("", "Driver/library version mismatch\nNVML library version: 580.95\n"):
            self.assertEqual(self.choose(no_card, "13.2"), "[90]")

    def test_says_why_a_card_is_left_out(self):
        self.assertRegex(self.choose("7.0", "13.2", "9.10"), r"^\[\] .*7\.0 needs CUDA 12.*not CUDA 13\.2")
        self.assertRegex(self.choose("7.0", "12.6", "9.11"), r"^\[\] .*from 9\.0 to 9\.10.*cuDNN 9\.11")
        self.assertRegex(self.choose("12.0", "12.6"), r"^\[\] .*later CUDA than 12\.6")
        self.assertRegex(self.choose("6.1\n8.6", "12.6"), r"^\[86\] .*6\.1 is too old")

    def test_reads_the_version_of_cudnn(self):
        numbers = {"MAJOR": 9, "MINOR": 10, "PATCHLEVEL": 2}
        self.write("cudnn_version_v9.h", "".join(f"#define CUDNN_{name} {n}\n" for name, n in numbers.items()))
        self.assertEqual(self.call('remat_read_cudnn_version(version .)\nmessage("${version}")'), "9.10")

    def test_passes_on_the_complaint_of_a_compiler_that_does_not_work(self):
        for script, expected in (("exit 0", r"^\[\]$"), ("echo clash of rsqrt; exit 1", "fetch-cuda.*clash of rsqrt")):
            nvcc = self.write_program("bin/nvcc", script)
            self.assertRegex(self.call(f'remat_try_nvcc(said "{nvcc}" .)\nmessage("[${{said}}]")'), expected)


class Configuring(MachineTest):
    def configure(self, *options, status):
        parts = ["-DREMAT_BUILD_PROGRAMS=OFF", "-DREMAT_BUILD_TESTS=OFF"]
        return self.run_on_machine(CMAKE, "-S", ROOT, "-B", "build", *parts, *options, status=status)

    def test_an_old_card_gets_the_cpu_unless_cuda_is_demanded(self):
        self.write_program("bin/nvidia-smi", "echo 6.1")
        text = self.configure(status=0)
        if "there is no CUDA toolkit" in text or "there is no cuDNN" in text:
            self.skipTest("NOT CHECKED: there is no CUDA toolkit with cuDNN")
        self.assertRegex(text, r"for the CPU only: .*6\.1 is too old")
        self.assertRegex(self.configure("-DREMAT_CUDA=ON", status=1), r"REMAT_CUDA is ON, but .*6\.1 is too old")

    def test_an_old_abseil_is_named(self):
        old = self.write("absl/abslConfig.cmake", "add_library(absl::flags INTERFACE IMPORTED)\n").parent
        self.assertIn("needs Abseil 20210324 or later", self.configure(f"-Dabsl_DIR={old}", status=1))


if __name__ == "__main__":
    unittest.main()
