"""The spec of train. Each field is a JSON key, a Python keyword and a CLI flag."""

from pydantic import Field

from seqaudit.models.architectures import Architecture
from seqaudit.training.spec import MaxLen, NextItemSpec


class TrainSpec(NextItemSpec):
    arch: Architecture = Field("sasrec", description="the architecture")
    width: int = Field(64, ge=4, le=1024, multiple_of=4, description="embedding dimension")
    layers: int = Field(2, ge=1, le=12, description="number of transformer blocks")
    max_len: MaxLen = 50
