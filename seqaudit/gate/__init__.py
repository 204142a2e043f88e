"""Policies, checks and verdicts, for any operation."""
