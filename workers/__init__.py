"""RQ workers, their job handlers, and the broker that connects them to the web process."""

from enum import StrEnum


# Not in settings.py, which imports pydantic and SQLAlchemy: every CLI command imports this to build its parser.
class QueueName(StrEnum):
    """Each queue has its own workers, which prevents head-of-line blocking by slower work."""

    SHORT = "short"
    UPLOADS = "uploads"
    LONG = "long"
