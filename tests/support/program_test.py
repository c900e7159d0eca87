"""The base of the tests that run programs as a user would."""

import re
import subprocess
import tempfile
import unittest
from pathlib import Path


class ProgramTest(unittest.TestCase):
    """Each test has a scratch folder, in which its commands run."""

    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def run_command(self, *command, status=0, **options):
        """Returns all that the command printed."""
        arguments = [str(part) for part in command]
        done = subprocess.run(arguments, cwd=self.folder, capture_output=True, text=True, **options)
        if re.search("built without lib(jpeg|png)", done.stderr):
            self.skipTest(f"NOT CHECKED: {done.stderr.strip()}")
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done.stdout + done.stderr

    def read(self, name):
        return (self.folder / name).read_bytes()
