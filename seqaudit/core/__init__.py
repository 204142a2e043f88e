"""Errors, specs, records and utilities that depend on no other package of seqaudit."""
