"""A process of published_step.py, as the benchmarks see it."""

import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from runs import Figures, Run


class RunFailed(Exception):
    pass


class Worker:
    """It imports at once, which takes longer than most runs, and takes the device only from its first run on.

    After a crash or a hang, the next run gets a new process.
    """

    def __init__(self, libraries: Sequence[str] = (), timeout_s: float = 600) -> None:
        self.command = [sys.executable, str(Path(__file__).with_name("published_step.py")), *libraries]
        self.timeout_s = timeout_s
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.has_imported = False

    def wait_for_imports(self) -> None:
        assert self.process.stdout is not None
        if not self.has_imported:
            self.process.stdout.readline()
            self.has_imported = True

    def run(self, run: Run) -> Figures:
        if self.process.returncode is not None:
            self.start()
        self.wait_for_imports()
        assert self.process.stdin is not None and self.process.stdout is not None
        watchdog = threading.Timer(self.timeout_s, self.process.kill)
        watchdog.start()
        try:
            with contextlib.suppress(BrokenPipeError):  # The missing answer says so.
                print(run.to_json(), file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
        finally:
            watchdog.cancel()
        if not line:
            raise RunFailed(f"its process ended with status {self.process.wait()}")
        answer = json.loads(line)
        if "error" in answer:
            raise RunFailed(answer["error"])
        return dict(answer)

    def stop(self) -> None:
        """Returns once the device's memory is free for the next worker."""
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
