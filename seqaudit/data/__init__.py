"""Parsing of interaction logs into per-user item sequences."""
