"""Proves that a user's own loop resumes exactly, or names what was left out."""

from savegame.check.in_process import check_resume
from savegame.check.result import CheckResult

__all__ = ["CheckResult", "check_resume"]
