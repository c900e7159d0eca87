"""Builds the README's program outside the checkout, in each way that the docs offer. The build's folder is in BUILD."""

import os
import re
import shutil
import unittest
from pathlib import Path

from program_test import ProgramTest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["BUILD"]).absolute()
CMAKE = os.environ.get("CMAKE", "cmake")


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


class Package(ProgramTest):
    def setUp(self):
        super().setUp()
        self.project = self.folder / "project"
        self.project.mkdir()
        (self.project / "train.cc").write_text(*code_blocks("README.md", "cpp"))
        (self.project / "CMakeLists.txt").write_text(*code_blocks("README.md", "cmake"))

    def build(self, project, *options):
        self.run_command(CMAKE, "-S", project, "-B", project / "build", *options)
        self.run_command(CMAKE, "--build", project / "build", "--parallel", len(os.sched_getaffinity(0)))
        return project / "build"

    def assert_trains(self, *options):
        text = self.run_command(self.build(self.project, *options) / "train")
        losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]
        self.assertLess(losses[-1], losses[0])
        self.assertRegex(text, r"recomputations +[1-9]")

    def test_installed_and_moved(self):
        self.run_command(CMAKE, "--install", BUILD, "--prefix", self.folder / "installed")
        prefix = (self.folder / "installed").rename(self.folder / "moved here")
        parts = code_blocks("docs/memory.md", "cpp")
        (self.project / "memory.cc").write_text(
            Path(__file__)
            .with_name("memory_page.cc.in")
            .read_text()
            .replace("@parts@", "".join(f"{{\n{part}}}\n" for part in parts))
        )
        with open(self.project / "CMakeLists.txt", "a") as lists:
            lists.write("add_executable(memory memory.cc)\ntarget_link_libraries(memory PRIVATE remat::remat)\n")
        self.assert_trains(f"-DCMAKE_PREFIX_PATH={prefix}")
        self.assertRegex(
            self.run_command(self.project / "build" / "memory"), r"(?s)running total.*free of.*smallest budget"
        )

        custom_op = shutil.copytree(ROOT / "examples" / "custom_op", self.folder / "custom_op")
        self.run_command(self.build(custom_op, f"-DCMAKE_PREFIX_PATH={prefix}") / "softplus")

    def test_archive(self):
        self.run_command(Path(CMAKE).with_name("cpack"), "--config", BUILD / "CPackConfig.cmake", "-B", "packed")
        (archive,) = (self.folder / "packed").glob("*.tar.gz")
        self.run_command("tar", "-xf", archive)
        prefix = self.folder / archive.name.removesuffix(".tar.gz")
        self.assert_trains(f"-DCMAKE_PREFIX_PATH={prefix}")
        self.assertIn("--budget", self.run_command(prefix / "bin" / "remat-report", "--help"))

    def test_git_url(self):
        if not shutil.which("git"):
            self.skipTest("NOT CHECKED: there is no git")
        source = self.folder / "remat"
        shutil.copytree(ROOT, source, ignore=lambda folder, names: self.not_source(Path(folder), names))
        git = [
            "git",
            "-C",
            source,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        for command in ("init --initial-branch main", "add .", "commit --message source"):
            self.run_command(*git, *command.split())
        (fetch,) = code_blocks("docs/building.md", "cmake")
        lists = self.project / "CMakeLists.txt"
        lists.write_text(
            lists.read_text().replace("find_package(remat REQUIRED)", fetch.replace("URL", source.as_uri()))
        )
        # The quickest build that there is.
        self.assert_trains(
            "-DREMAT_CUDA=OFF", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=24"
        )

    @staticmethod
    def not_source(folder, names):
        return [name for name in names if name.startswith(".") or (folder / name / "CMakeCache.txt").exists()]


if __name__ == "__main__":
    unittest.main()
