from collections import Counter, defaultdict
from itertools import pairwise

from seqaudit.api import load_data
from seqaudit.data.synthetic import write_synthetic_log
from tests.data.conftest import get_histories


def test_log_is_determined_by_the_seed(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_synthetic_log(tmp_path / name, user_count=20, item_count=10, seed=seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


def test_next_item_is_predictable_from_the_previous_item(tmp_path):
    write_synthetic_log(tmp_path / "log.csv", user_count=500)
    histories = list(get_histories(load_data(tmp_path / "log.csv")).values())
    assert len(histories) == 500
    assert all(6 <= len(set(items)) == len(items) <= 30 for items in histories)

    successors = defaultdict(Counter)
    for items in histories:
        for item, next_item in pairwise(items[:-1]):
            successors[item][next_item] += 1
    hit_count = sum(items[-1] in dict(successors[items[-2]].most_common(10)) for items in histories)
    assert hit_count > 250  # random guessing gives about 17
