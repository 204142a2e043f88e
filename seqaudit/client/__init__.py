"""A client for a seqaudit server. It does not import torch."""

from seqaudit.client.client import Client

__all__ = ["Client"]
