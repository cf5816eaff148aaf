"""Moved to `division`."""

from .division import RecordRange

__all__ = ["RecordRange"]
