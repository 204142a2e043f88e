"""The mapping between external item ids and dense indices."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value

UNKNOWN_INDEX = -1


class ItemMap:
    def __init__(self, ids: Sequence[str]) -> None:
        self.ids = tuple(ids)
        self._indices = {item: index for index, item in enumerate(self.ids)}
        if len(self._indices) < len(self.ids):
            duplicate_id = Counter(self.ids).most_common(1)[0][0]
            raise InputError(f"the item id {quote_value(duplicate_id)} is listed more than once")

    def __len__(self) -> int:
        return len(self.ids)

    def get_indices(self, ids: Iterable[str]) -> list[int]:
        try:
            return [self._indices[item] for item in ids]
        except KeyError as error:
            raise InputError(
                f"unknown item {quote_value(error.args[0])}: the model has {len(self):,} ids, "
                f"such as {quote_value(self.ids[0])}"
            ) from None

    def find_indices(self, ids: Iterable[str]) -> np.ndarray:
        """Return the index of each id, or UNKNOWN_INDEX."""
        return np.fromiter((self._indices.get(item, UNKNOWN_INDEX) for item in ids), np.int64)

    def find_known_indices(self, ids: Sequence[str], field_name: str) -> np.ndarray:
        """Return the indices of the known `ids`. Raise InputError, naming `field_name`, if there are none."""
        indices = self.find_indices(ids)
        if (indices == UNKNOWN_INDEX).all():
            raise InputError(
                f"the model knows none of {field_name}: the list has ids like {quote_value(ids[0])} and the model like "
                f"{quote_value(self.ids[0])}"
            )
        return indices[indices != UNKNOWN_INDEX]

    def get_ids(self, indices: Iterable[int]) -> list[str]:
        return [self.ids[index] for index in indices]

    @cached_property
    def indices_sorted_by_id(self) -> np.ndarray:
        """The indices sorted by id. Two models with the same items list them in the same order."""
        return np.array(sorted(range(len(self)), key=self.ids.__getitem__))
