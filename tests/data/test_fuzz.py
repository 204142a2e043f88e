"""A mutated file either produces valid histories or raises InputError with a printable message."""

import random

import numpy as np
import pytest

from seqaudit.api import load_data
from seqaudit.core.errors import InputError
from seqaudit.data.titles import read_titles
from tests.data.test_formats import EXPECTED, ROWS, SEQUENCES, SERIALIZATIONS
from tests.data.test_invalid_input import AMBIGUOUS_CASES
from tests.data.test_timestamps import TIMESTAMP_FORMATS, make_log
from tests.data.test_workbook import encode_workbook

SAMPLES = [
    *[*SERIALIZATIONS.values(), *SEQUENCES.values()] * 2,  # outweighs AMBIGUOUS_CASES, which are rejected unmutated
    *(case[0] for case in AMBIGUOUS_CASES),
    *map(make_log, TIMESTAMP_FORMATS),
    '{"session": 1, "events": [{"aid": 4, "ts": 1}, {"aid": 5, "ts": 2}], "device": {"os": "x"}}\n',
    "user,item,ts,history\n1,4,1,\n1,5,2,4\n1,6,3,4 5\n",
    encode_workbook({"Events": [["user", "item", "time"], [1, 4, 45322.5]]}),
]
TITLE_SAMPLES = [
    'item_id,title\n1,"Heat, the film"\n2,Up\n',
    "1::Heat::Crime\n2::Up::Drama\n",
    '{"id": 1, "name": "Up"}',
]
FRAGMENTS = [*(bytes([byte]) for byte in b"\"',;|\t\n\r \0\xff[]{}-.:%#\\^"), b"::", b"9" * 30, b"1e999", b"null"]
FRAGMENTS += ["²".encode(), "٣".encode(), b"\\ud800", b"\x1f", b"timestamp", b"items"]
OPTIONS = [
    *({"layout": layout} for layout in ("table", "pairs", "ratings", "sequences")),
    *({"separator": separator} for separator in ("tab", " ", "::", "\\", "^")),
    *({"encoding": encoding} for encoding in ("utf-16", "utf-7", "idna", "hex", "unicode_escape")),
    *({flag: True} for flag in ("file_order", "literal_quotes", "verbatim_ids", "skip_incomplete")),
    {"user_column": "1", "item_column": "2", "time_column": "3"},
    {"time_column": "3+4"},
    {"date_order": "ymd"},
    {"skip_lines": 2},
    {"k_core": 2},
]


def mutate_sample(rng, samples):
    sample = rng.choice(samples)
    content = bytearray(sample.encode() if isinstance(sample, str) else sample)
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        span = slice(start, start + rng.choice([0, 1, 1, 1, 4, 10_000]))
        content[span] = rng.choice([b"", rng.randbytes(1), rng.choice(FRAGMENTS), content[span] * 3])
    return bytes(content)


def check_log(path, options):
    data = load_data(path, **options)
    assert len(set(data.users)) == len(data.users) == len(data.offsets) - 1
    assert len(set(data.items)) == len(data.items) == len(np.unique(data.codes)) == data.codes.max() + 1
    assert (np.diff(data.offsets) > 0).all() and data.offsets[-1] == len(data.codes)
    assert all(name and name == name.strip(" \t\n") for name in data.users + data.items)
    assert data.last_times is None or np.isfinite(data.last_times).all()
    assert data.summary.model_dump_json()


def check_titles(path, options):
    assert all(item and title for item, title in read_titles(path).items())


def check_seed(seed, path):
    """Return True if the file mutated with `seed` was read, and False if it was rejected."""
    rng = random.Random(seed)
    path.write_bytes(mutate_sample(rng, SAMPLES if seed % 5 else TITLE_SAMPLES))
    options = rng.choice(OPTIONS) if rng.random() < 0.4 else {}
    try:
        (check_log if seed % 5 else check_titles)(path, options)
    except InputError as error:
        message = str(error)
        assert message.startswith("log: ") and message.isprintable() and len(message) < 800, seed
        assert str(path.parent) not in message
        return False
    return True


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_mutated_files_are_read_or_rejected(tmp_path, first_seed):
    is_read = {seed: check_seed(seed, tmp_path / "log") for seed in range(first_seed, first_seed + 100)}
    assert 15 <= sum(is_read[seed] for seed in is_read if seed % 5) <= 60
    assert 1 <= sum(is_read[seed] for seed in is_read if not seed % 5) < 20


@pytest.mark.parametrize("seed", range(20))
def test_mutating_an_unused_column_does_not_change_the_histories(read_histories, seed):
    rng = random.Random(seed)
    fragments = [fragment for fragment in FRAGMENTS if fragment not in (b",", b"\n", b"\r", b"\0", b"\x1f")]
    rows = [f"{user},{item},{time},x".encode() + b"".join(rng.choices(fragments, k=5)) for user, item, time in ROWS]
    assert read_histories(b"\n".join([b"user,item,timestamp,comment", *rows])) == EXPECTED
