"""Moved to `options`."""

from .options import Reporter

__all__ = ["Reporter"]
