"""The errors that callers should handle. Interfaces map them to exit codes and statuses."""


class SeqauditError(Exception):
    """A run failed. The message is written for the user."""


class InputError(SeqauditError, ValueError):
    """A file, id or setting cannot be used. The message names the cause."""
