"""Checks seeds in worker processes, and outlives those that crash or hang."""

import collections
import ctypes
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback

NOTE_BYTES = 1 << 16
HAS_FAILED = 3


class Failure(Exception):
    def __init__(self, summary, details):
        super().__init__(summary, details)
        self.summary, self.details = summary, details


class _Progress(ctypes.Structure):
    """A worker keeps this in shared memory, so that it can be read after a crash."""

    _fields_ = [
        ("finished", ctypes.c_int64),
        ("counts", ctypes.c_char * 1024),
        ("summary", ctypes.c_char * 256),
        ("note", ctypes.c_char * NOTE_BYTES),
    ]


def _work(checker, seeds, progress):
    def announce(text):
        progress.note = text.encode()[: NOTE_BYTES - 1]

    counts = collections.Counter()
    try:
        checker.prepare()
        for seed in seeds:
            counts.update(checker(seed, announce))
            progress.counts = json.dumps(counts).encode()
            progress.finished += 1
    except Exception as error:
        failure = error if isinstance(error, Failure) else Failure(type(error).__name__, traceback.format_exc())
        progress.summary = failure.summary.encode()
        announce(failure.details)
        os._exit(HAS_FAILED)  # Its memory may be corrupt, so a new worker goes on.


class _Worker:
    def __init__(self, context, checker, seeds):
        self.seeds = seeds
        self.progress = context.RawValue(_Progress)
        self.process = context.Process(target=_work, args=(checker, seeds, self.progress), daemon=True)
        self.process.start()
        self._last_seen = (0, time.monotonic())
        self._has_hung = False

    def stop_if_hung(self, timeout):
        finished, since = self._last_seen
        if self.progress.finished != finished:
            self._last_seen = (self.progress.finished, time.monotonic())
        elif time.monotonic() - since > timeout and self.process.is_alive():
            self._has_hung = True
            os.kill(self.process.pid, signal.SIGABRT)  # faulthandler prints where its threads are
            self.process.join(5)
            self.process.kill()
            self.process.join()

    def failure(self):
        code = self.process.exitcode
        if self._has_hung:
            summary = "a hang"
        elif code == HAS_FAILED:
            summary = self.progress.summary.decode()
        else:
            summary = f"a crash with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}"
        return Failure(summary, self.progress.note.decode(errors="replace"))


def failures(checker, seeds, counts, jobs, timeout, start_method):
    """Yields each failing seed with its Failure, and adds to `counts` what the others have done.

    A worker calls `checker.prepare()`, and then `checker(seed, announce)` for each seed. That returns counts or raises
    a Failure. What it last gave to `announce` describes a crash or a hang.
    """
    context = multiprocessing.get_context(start_method)
    workers = [_Worker(context, checker, seeds[first::jobs]) for first in range(min(jobs, len(seeds)))]
    try:
        while workers:
            multiprocessing.connection.wait([worker.process.sentinel for worker in workers], timeout=0.5)
            for worker in list(workers):
                worker.stop_if_hung(timeout)
                if worker.process.is_alive():
                    continue
                workers.remove(worker)
                finished = worker.progress.finished
                counts.update(json.loads(worker.progress.counts or "{}"), passed=finished)
                if worker.process.exitcode == 0 and finished == len(worker.seeds):
                    continue
                # A crash at exit goes to the last seed.
                yield worker.seeds[min(finished, len(worker.seeds) - 1)], worker.failure()
                if rest := worker.seeds[finished + 1 :]:
                    workers.append(_Worker(context, checker, rest))
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()
            counts.update(json.loads(worker.progress.counts or "{}"), passed=worker.progress.finished)
