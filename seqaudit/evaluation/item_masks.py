"""Boolean masks over a model's items, built from lists of ids."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from seqaudit.core.formatting import quote_value
from seqaudit.core.records import Finding
from seqaudit.core.specs import ThreatSpec
from seqaudit.models.item_map import UNKNOWN_INDEX, ItemMap
from seqaudit.models.recommender import Recommender


def build_item_mask(model: Recommender, ids: Sequence[str] | None, field_name: str) -> Tensor | None:
    """Return bool [items], or None if `ids` is None. Unknown ids are ignored, unless all of `ids` are unknown."""
    if ids is None:
        return None
    indices = model.items.find_known_indices(ids, field_name)
    mask = torch.zeros(len(model.items), dtype=torch.bool, device=model.device)
    return mask.index_fill_(0, torch.as_tensor(indices, device=model.device), True)


def check_unknown_ids(items: ItemMap, spec: ThreatSpec) -> Iterator[Finding]:
    for name, ids in spec.get_item_lists().items():
        if len(unknown := np.flatnonzero(items.find_indices(ids) == UNKNOWN_INDEX)):
            yield Finding(
                code=f"unknown_{name}",
                level="warning",
                message=f"The model does not know {len(unknown):,} of the {len(ids):,} ids in {name}, such as "
                f"{quote_value(ids[unknown[0]])}. They were ignored.",
            )


def mask_unlisted(scores: Tensor, mask: Tensor | None, items: Tensor | slice = slice(None)) -> Tensor:
    """Set the `scores` of the `items` that are False in `mask` to -inf, in place. A `mask` of None changes nothing."""
    return scores if mask is None else scores.masked_fill_(~mask[items], -torch.inf)
