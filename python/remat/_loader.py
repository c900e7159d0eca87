"""Loads PyTorch's libraries, which the extension needs, and refuses a PyTorch that it was not compiled for."""

import sys

import torch

from remat._built_for import TORCH_VERSION

if torch.__version__ != TORCH_VERSION:
    raise ImportError(
        f"remat was built for PyTorch {TORCH_VERSION}, and this is {torch.__version__}. Build it again, with its "
        f"folder or git URL as SOURCE:\n    {sys.executable} -m pip install --no-build-isolation --no-cache-dir "
        "--no-deps --force-reinstall SOURCE"
    )
