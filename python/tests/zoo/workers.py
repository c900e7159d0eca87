"""Processes that run one task after another. A crash or a hang costs only the task."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import queue
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

from zoo.findings import Failure, NotInLibrary

ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "DIFFUSERS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}


def _serve(connection):
    os.environ.update(ENVIRONMENT)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    importlib.import_module("torch").backends.cudnn.deterministic = True
    while True:
        module, function, arguments = connection.recv()
        try:
            connection.send(getattr(importlib.import_module(module), function)(*arguments))
        except NotInLibrary as error:
            connection.send(error)
        except Exception as error:
            traceback.print_exc()
            connection.send(Failure(f"{type(error).__name__}: {error}"))
        gc.collect()
        gc.freeze()  # or else each collection walks all that has been imported


class _Worker:
    def __init__(self):
        self.process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None

    def run(self, task, timeout_s):
        if self.process is None:
            self._start()
        try:
            self.connection.send(task)
            has_answered = self.connection.poll(timeout_s)
            answer = self.connection.recv() if has_answered else Failure(f"no answer within {timeout_s:g} s")
        except (EOFError, ConnectionError):
            self.process.join()
            answer = Failure(f"the process ended with status {self.process.exitcode}")
        if isinstance(answer, Failure):
            self.stop()  # An error on a GPU can spoil all later work.
        return answer


class Workers:
    def __init__(self, count, timeout_s):
        self.workers = [_Worker() for _ in range(count)]
        self.timeout_s = timeout_s

    def map(self, module, function, argument_lists):
        """Yields, in order, each call's result, or its Failure or NotInLibrary."""
        idle = queue.SimpleQueue()
        for worker in self.workers:
            idle.put(worker)

        def run(arguments):
            worker = idle.get()
            try:
                return worker.run((module, function, arguments), self.timeout_s)
            finally:
                idle.put(worker)

        with ThreadPoolExecutor(len(self.workers)) as threads:
            yield from threads.map(run, argument_lists)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.stop()
