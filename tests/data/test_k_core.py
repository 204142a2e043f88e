import random
from collections import Counter

import numpy as np
import pytest

from seqaudit.core.errors import InputError
from seqaudit.data.reading import filter_k_core


@pytest.mark.parametrize("seed", range(5))
def test_k_core_matches_iterative_single_event_removal(load_log, read_histories, seed):
    sample_index = random.Random(seed).randrange
    events = [(f"u{sample_index(30)}", f"i{sample_index(30)}", time) for time in range(130)]
    content = "user,item,time\n" + "".join("{},{},{}\n".format(*event) for event in reversed(events))
    while True:
        counts = Counter(name for event in events for name in event[:2])
        infrequent_event = next((event for event in events if min(counts[event[0]], counts[event[1]]) < 3), None)
        if infrequent_event is None:
            break
        events.remove(infrequent_event)
    expected = {}
    for user, item, _ in events:
        expected.setdefault(user, []).append(item)

    assert read_histories(content, k_core=3) == expected
    assert set(load_log(content, k_core=3).items) == {item for _, item, _ in events}


def test_path_graph_exceeds_the_round_limit():
    edges = np.arange(2000)
    with pytest.raises(InputError, match="limit of 300 rounds"):
        filter_k_core(edges // 2, (edges + 1) // 2, 2)
