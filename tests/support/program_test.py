"""The base of the tests that run programs as a user would.

The environment names the programs' folder in PROGRAMS, and the type of device to test in DEVICE_TYPE.
"""

import json
import os
import re
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

PROGRAMS = Path(os.environ.get("PROGRAMS", "build/bin")).absolute()
PLAIN = os.environ.get("DEVICE_TYPE", "cpu")
REMAT = f"{PLAIN}+remat"


class ProgramTest(unittest.TestCase):
    """Each test has a scratch folder, in which its commands run."""

    program = ""  # if empty, each command line starts with its program's name
    common_flags = ""

    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def run_command(self, *command, status=0, **options):
        """Returns all that the command printed."""
        arguments = [str(part) for part in command]
        done = subprocess.run(arguments, cwd=self.folder, capture_output=True, text=True, **options)
        if re.search("built without lib(jpeg|png|exif)", done.stderr):
            self.skipTest(f"NOT CHECKED: {done.stderr.strip()}")
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done.stdout + done.stderr

    def command(self, line):
        program, *flags = f"{self.program} {line}".split()
        return [PROGRAMS / program, *self.common_flags.split(), *flags]

    def run_program(self, line, status=0, **options):
        return self.run_command(*self.command(line), status=status, **options)

    def download(self, repository, *names):
        """The folder that holds these files from Hugging Face's hub. They are named, as a mirror may not list them."""
        import huggingface_hub

        try:
            return [Path(huggingface_hub.hf_hub_download(repository, name)) for name in names][0].parent
        except (OSError, huggingface_hub.errors.OfflineModeIsEnabled) as error:
            self.skipTest(f"NOT CHECKED: cannot download {repository}: {error}")

    def read(self, name):
        return (self.folder / name).read_bytes()

    def files(self):
        """The bytes of every file in the folder, by path."""
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def read_safetensors(self, name):
        """The header, and the tensors' bytes."""
        content = self.read(name)
        end = 8 + struct.unpack_from("<Q", content)[0]
        return json.loads(content[8:end]), bytearray(content[end:])

    def write_safetensors(self, name, header, data):
        text = json.dumps(header).encode()
        (self.folder / name).write_bytes(struct.pack("<Q", len(text)) + text + data)

    def make_as_first_release(self, checkpoint, fingerprint):
        """Release 0.1.0 knew the data by its fingerprint alone."""
        header, data = self.read_safetensors(checkpoint)
        metadata = header["__metadata__"]
        del metadata["setting.data contents"], metadata["setting.data dates"]
        metadata["setting.--data"] = fingerprint
        self.write_safetensors(checkpoint, header, data)
