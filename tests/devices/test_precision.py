"""A user's module is audited in IEEE float32, whatever the calling program has set."""

import pytest
import torch

import seqaudit
from seqaudit.models.devices import choose_device

BACKENDS = torch.backends
OPERATORS = [
    *(BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn),
    *(BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv, BACKENDS.mkldnn.rnn),
]


def get_precisions():
    return [operator.fp32_precision for operator in OPERATORS]


class Gru(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru = torch.nn.Embedding(21, 8), torch.nn.GRU(8, 8, batch_first=True)
        self.register_buffer("bias", torch.zeros(21))
        self.precisions = set()

    def forward(self, ids):
        self.precisions.update(get_precisions())
        return self.gru(self.embedding(ids))[0][:, -1] @ self.embedding.weight.T + self.bias


def adapt_module(module):
    signature = {"max_len": 4, "padding": "left", "padding_index": 0, "first_item": 1}
    return seqaudit.from_module(module, embedding=module.embedding, items=range(1, 21), **signature)


@pytest.fixture
def module():
    torch.manual_seed(0)
    yield Gru().to(choose_device("auto"))
    BACKENDS.fp32_precision = "none"


@pytest.mark.parametrize("precision", ["none", "ieee", "tf32"])
def test_every_operator_uses_ieee_and_the_callers_settings_are_restored(module, precision):
    BACKENDS.fp32_precision = "tf32"
    inherited = get_precisions()
    BACKENDS.fp32_precision = precision
    expected = get_precisions()
    assert seqaudit.attack(adapt_module(module), [1, 2, 3], method="paper", min_similarity=-1).edits
    assert module.precisions == {"ieee"}
    assert (get_precisions(), BACKENDS.cudnn.enabled) == (expected, True)
    BACKENDS.fp32_precision = "tf32"
    assert get_precisions() == inherited


def test_the_model_hash_covers_buffers(module):
    before = adapt_module(module).summary.sha256
    module.bias[3] = 1
    assert adapt_module(module).summary.sha256 != before
