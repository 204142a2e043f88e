"""The guard for a serving stack. It depends only on the standard library."""

from collections.abc import Hashable, Iterable
from itertools import chain, zip_longest

from seqaudit.core.errors import InputError


def interleave_rankings[Item: Hashable](
    rankings: Iterable[Iterable[Item]], k: int | None = None, *, exclude: Iterable[Item] = ()
) -> list[Item]:
    """Merge rankings round-robin, and drop later duplicates.

    Args:
        rankings: The item ids, best first, for the history, then for the history without its newest item, and so on.
            Each requires at least `k` items that are not in `exclude`, unless the model has no more.
        k: The maximum length of the result. By default it has every item.
        exclude: Ids to remove from each ranking before the merge, usually those of the whole history.

    Returns:
        The item ids in the order in which to serve them.

    Raises:
        InputError: `k` is negative, or a ranking or `exclude` is a string rather than a collection of ids.
    """
    rankings = list(rankings)
    if any(isinstance(ids, str | bytes) for ids in (*rankings, exclude)):
        raise InputError("each of `rankings`, and `exclude`, must be a collection of item ids, not a string")
    if k is not None and k < 0:
        raise InputError(f"k must be at least 0, not {k}")
    excluded = set(exclude)
    # Each item is wrapped in a tuple, so that the empty tuple can fill an exhausted ranking.
    filtered = ([(item,) for item in ranking if item not in excluded] for ranking in rankings)
    entries = chain.from_iterable(zip_longest(*filtered, fillvalue=()))
    return list(dict.fromkeys(chain.from_iterable(entries)))[:k]
