"""Moved to report/lmlist.py."""

from ..report.lmlist import lmlist

__all__ = ["lmlist"]
