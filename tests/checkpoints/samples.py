"""The sample checkpoints in the shared directory, with the settings and log that each requires."""

import json
from dataclasses import dataclass
from functools import cache

import pytest

import seqaudit
from tests.shared import get_shared_path

SETTINGS = {
    "paper-bert4rec-beauty": {},
    "paper-locker-beauty": {},
    "paper-narm-beauty": {"max_len": 50},
    "paper-sasrec-beauty": {},
    "paper-sasrec-ml1m": {},
    "pmixer-sasrec-2024": {"variant": "query_norm"},
    "pmixer-sasrec-old": {},
    "pmixer-sasrec-postnorm": {},
    "pmixer-sasrec-prenorm": {},
    "recbole-bert4rec": {},
    "recbole-bert4rec-v1.1": {},
    "recbole-gru4rec": {},
    "recbole-narm": {},
    "recbole-sasrec": {},
    "rectools-bert4rec": {},
    "rectools-sasrec": {},
    "rectools-sasrec-features": {},
    "replay-sasrec": {"heads": 2, "activation": "relu"},
    "replay-sasrec-legacy": {},
}
HUGGINGFACE_SETTINGS = {
    "hf-bert": {"first_item": 2, "mask_index": 1},
    "hf-gpt2": {"first_item": 1},
    "hf-llama": {"first_item": 1},
}
# test_rectools.py covers the import and export of the additional RecTools architectures.
ALL_SETTINGS = SETTINGS | HUGGINGFACE_SETTINGS | {f"rectools-{name}": {} for name in ("esasrec", "hstu", "hstu-time")}


@dataclass(frozen=True)
class Sample:
    name: str

    @property
    def directory(self):
        return get_shared_path(f"checkpoints/{self.name}")

    @property
    def checkpoint(self):
        files = (path for suffix in ("pth", "ckpt", "pkl") for path in self.directory.glob(f"*.{suffix}"))
        return next(files, self.directory)

    @property
    def items(self):
        return next(self.directory.glob("items.txt"), None)

    @property
    def settings(self):
        return ALL_SETTINGS[self.name]

    @property
    def flags(self):
        items = ["--items", str(self.items)] if self.items else []
        return items + [f"--set={name}={value}" for name, value in self.settings.items()]

    @property
    def cases(self):
        return json.loads((self.directory / "expected.json").read_text())["cases"]

    @property
    def model(self):
        return _load_model(self)

    @property
    def log_file(self):
        is_ml_1m = self.name.endswith(("ml1m", "2024", "old"))
        name = "beauty.txt" if "beauty" in self.name else "ml-1m.txt" if is_ml_1m else "ml-100k.inter"
        return get_shared_path(f"data/{name}")

    @property
    def log(self):
        return _load_log(self.log_file)

    def assert_matches(self, model, tolerance=1e-4):
        for case in self.cases:
            recommendation = seqaudit.recommend(model, **get_request_fields(case), k=40, keep_seen=True)
            assert_case_matches(case, recommendation.items, recommendation.scores, tolerance)


@cache
def _load_model(sample):
    return seqaudit.load_model(sample.checkpoint, items=sample.items, settings=sample.settings)


@cache
def _load_log(path):
    return seqaudit.load_data(path)


def get_request_fields(case):
    return {"sequence": case["history"]} | {key: case[key] for key in ("timestamps", "query_timestamp") if key in case}


def assert_case_matches(case, items, scores, tolerance=1e-4):
    """Compare scores both by rank and by item, because nearly tied items may swap ranks."""
    expected = pytest.approx(case["scores"], abs=tolerance)
    assert scores[:20] == expected
    assert [scores[items.index(str(item))] for item in case["top"]] == expected


def parametrize_names(names):
    return pytest.mark.parametrize("sample", list(map(Sample, names)), ids=list(names))


parametrize_samples = parametrize_names(SETTINGS)
