"""What the workers send to the command, which does not import PyTorch itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reference:
    """Plain PyTorch's step, at one size and with or without its deterministic algorithms."""

    is_deterministic: bool
    # Of those results that plain PyTorch repeats.
    digests: dict[str, str]
    peak_bytes: int = 0
    checkpointing_peak_bytes: int | None = None


@dataclass(frozen=True)
class Baseline:
    # The first of each has the default settings.
    deep: list[Reference]
    shallow: Reference
    note: str


@dataclass(frozen=True)
class Verdict:
    # Within the budget, unless that run failed.
    recomputations: int | None
    faults: list[str]


class NotInLibrary(Exception):
    """The installed version lacks the architecture."""


class Failure(Exception):
    """A task raised, crashed or hung."""
