"""Runs any PyTorch program within a memory budget, by evicting tensors and recomputing them when they are needed."""

from remat import _loader  # noqa: F401  # It must come before anything imports remat._C.
from remat._account import (
    DeviceInfo,
    MemoryChange,
    OpStats,
    Phase,
    Stats,
    device_info,
    phase,
    reset_stats,
    stats,
)
from remat._budget import OutOfMemory, budget, clear_budget, set_budget, set_fusion, set_policy, set_recompute_limit
from remat._custom_ops import allow_recompute
from remat._forecast import Forecast
from remat._recordings import Profile, profile, trace
from remat._state_dicts import state_dict_on_cpu

__all__ = [
    "DeviceInfo",
    "Forecast",
    "MemoryChange",
    "OpStats",
    "OutOfMemory",
    "Phase",
    "Profile",
    "Stats",
    "allow_recompute",
    "budget",
    "clear_budget",
    "device_info",
    "phase",
    "profile",
    "reset_stats",
    "set_budget",
    "set_fusion",
    "set_policy",
    "set_recompute_limit",
    "state_dict_on_cpu",
    "stats",
    "trace",
]
