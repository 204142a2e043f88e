import json
from pathlib import Path

import torch

TRAINING_SPEC = {
    "epochs": 12,
    "width": 16,
    "max_len": 12,
    "learning_rate": 0.01,
    "batch_size": 64,
    "defense": "consistency",
    "strength": 6,
}
FAST_SPEC = {"method": "exact", "users": 200, "targets": 3}
FAST_FLAGS = [f"--{name}={value}" for name, value in FAST_SPEC.items()]
OUTPUT_FILES = {
    "report.json",
    "examples.jsonl",
    "pairing.json",
    ".gitignore",
    "report.html",
    "report.md",
    "report.sarif",
    "junit.xml",
}


def read_report(directory):
    return json.loads(Path(directory, "report.json").read_text())


def write_file(name, text):
    Path(name).write_text(text, "utf-8")
    return name


def spread_embeddings(model):
    """Reduce the cosines between similarity vectors, so that half of the items have no legal substitute."""
    vectors = model.unit_embeddings
    for _ in range(300):
        neighbor_mean = (vectors @ vectors.T).fill_diagonal_(-1).mul(20).softmax(1) @ vectors
        vectors = torch.nn.functional.normalize(vectors - 0.1 * neighbor_mean)
    vectors[1::4] = vectors[::4][: len(vectors[1::4])]
    model.embeddings = model.unit_embeddings = vectors
    return model


def get_finding_codes(report, level):
    return {finding.code for finding in report.findings if finding.level == level}
