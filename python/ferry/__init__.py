"""Expert-parallel dispatch and combine for Mixture-of-Experts models."""

from ferry import _core, nn, sglang
from ferry._engine import dump
from ferry._errors import Error, InvalidArgument, MissingRank, Refused, SystemFailure, Timeout, TimeoutRecord
from ferry._group import Group, Member, MemoryUse, Received
from ferry._members import Replacement
from ferry._route import Layout, Placement, Route

__version__ = _core.VERSION

__all__ = [
    "Error",
    "Group",
    "InvalidArgument",
    "Layout",
    "Member",
    "MemoryUse",
    "MissingRank",
    "Placement",
    "Received",
    "Refused",
    "Replacement",
    "Route",
    "SystemFailure",
    "Timeout",
    "TimeoutRecord",
    "dump",
    "nn",
    "sglang",
]
