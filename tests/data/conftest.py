from itertools import pairwise

import pytest

from seqaudit.api import load_data


def get_histories(data):
    spans = pairwise(data.offsets)
    return {
        user: [data.items[code] for code in data.codes[start:stop]]
        for user, (start, stop) in zip(data.users, spans, strict=True)
    }


@pytest.fixture
def save_log(tmp_path):
    def write_file(content, name="log"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def load_log(save_log):
    return lambda content, **options: load_data(save_log(content), **options)


@pytest.fixture
def read_histories(load_log):
    return lambda content, **options: get_histories(load_log(content, **options))


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrink the block and chunk sizes, so that a small file spans several."""
    monkeypatch.setattr("seqaudit.data.text.SAMPLE_CHARACTERS", 200)
    monkeypatch.setattr("seqaudit.data.text.BLOCK_CHARACTERS", 70)
    monkeypatch.setattr("seqaudit.data.reading._SORT_CHUNK_SIZE", 16)
