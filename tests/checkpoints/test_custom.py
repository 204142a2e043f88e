"""Custom architectures: ONNX files, and torch modules wrapped by from_module."""

import pytest
import torch

import seqaudit
from seqaudit.models.histories import Histories, wrap_unedited
from tests.checkpoints.custom import (
    ONNX_SETTINGS,
    SIGNATURE,
    PoolingModel,
    build_onnx_graph,
    compute_module_scores,
    save_graph,
)
from tests.checkpoints.synthetic import HISTORIES, ITEM_COUNT, MAX_LEN, WIDTH, compute_scores, write_ids
from tests.oracle import Oracle


def wrap_module(module, **fields):
    return seqaudit.from_module(
        module, embedding=module.embedding, items=range(1, ITEM_COUNT + 1), **SIGNATURE | fields
    )


@pytest.fixture
def options(tmp_path):
    return {"items": write_ids(tmp_path), "settings": ONNX_SETTINGS}


@pytest.fixture(params=["module", "onnx", "converted onnx"])
def model(request, tmp_path, options):
    if request.param == "module":
        return wrap_module(PoolingModel())
    model = seqaudit.load_model(save_graph(build_onnx_graph(PoolingModel()), tmp_path), **options)
    if request.param == "onnx":
        return model
    seqaudit.save_model(model, tmp_path / "native.safetensors")
    return seqaudit.load_model(tmp_path / "native.safetensors")


def test_scores_and_embeddings_match_the_module(model):
    torch.testing.assert_close(compute_scores(model), compute_module_scores(PoolingModel(), HISTORIES))
    assert torch.equal(model.embeddings.cpu(), PoolingModel().embedding.weight[1:])


@pytest.mark.parametrize("method", ["exact", "search", "random"])
def test_attacks_are_valid_and_exact_matches_brute_force(model, method):
    threat = {"edits": ["substitute", "insert", "delete"], "min_similarity": 0.3}
    oracle = Oracle(model, **threat)
    for result in seqaudit.attack(
        model, sequences=HISTORIES, method=method, target="9", k=ITEM_COUNT, **threat
    ).results:
        oracle.assert_legal_and_replays(result)
        if method == "exact":
            assert result.attacked_rank == oracle.find_extreme_rank(result.sequence, "9", 1, promote=True)


def test_flop_estimate_includes_the_matrix_products(model):
    histories = wrap_unedited(Histories.from_rows([[1]], model.device))
    assert model.forward_flops >= 2 * WIDTH * (MAX_LEN + ITEM_COUNT + 1)
    assert model.estimate_flops(histories).item() > model.forward_flops


def test_gradient_attack_requires_a_torch_module(model):
    if model.has_gradients:
        result = seqaudit.attack(model, HISTORIES[2], method="paper", budget=2, min_similarity=0.2)
        Oracle(model, min_similarity=0.2).assert_legal_and_replays(result)
        assert result.attacked_rank > 1
    else:
        with pytest.raises(seqaudit.InputError, match="gives no gradients"):
            seqaudit.attack(model, HISTORIES[2], method="paper")


def test_attack_uses_weights_updated_after_wrapping():
    module, threat = PoolingModel(), {"sequences": HISTORIES, "method": "exact", "min_similarity": 0.9}
    model = wrap_module(module)
    before = seqaudit.attack(model, **threat)
    module.embedding.weight.data[:, 0] += 8
    assert seqaudit.attack(model, **threat) == seqaudit.attack(wrap_module(module), **threat) != before


class RecurrentModel(torch.nn.Module):
    """A model with right padding, a lengths input, zero-based item indices and in-place embedding scaling."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embedding = torch.nn.Embedding(ITEM_COUNT + 1, WIDTH)
            self.lstm = torch.nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.dropout = torch.nn.Dropout(0.5)

    def compute_scores(self, x, lengths):
        return self.lstm(self.dropout(x))[0][torch.arange(len(x)), lengths - 1] @ self.embedding.weight[:-1].T

    def forward(self, ids, lengths):
        return self.compute_scores(self.embedding(ids).mul_(2), lengths)


def test_input_gradients_are_indexed_from_the_newest_item():
    module = RecurrentModel()
    model = wrap_module(module, padding="right", padding_index=ITEM_COUNT, first_item=0, takes_lengths=True)
    histories, directions = Histories.from_rows([[4, 9, 2]], model.device), torch.linspace(-1, 1, ITEM_COUNT)[None]
    gradients = model.compute_input_gradients(
        wrap_unedited(histories), model.encode_with_cache(histories), directions[:, None], torch.tensor([[0, 2, 5]])
    )[:, 0]
    x = module.embedding.weight[[4, 9, 2]].detach()[None].requires_grad_()
    (expected,) = torch.autograd.grad((module.compute_scores(2 * x, torch.tensor([3])) * directions).sum(), x)
    torch.testing.assert_close(gradients, expected[:, [2, 0, 0]])
    assert all(weight.grad is None for weight in module.parameters())
    assert model.forward_flops >= MAX_LEN * 16 * WIDTH**2


@pytest.mark.parametrize(
    ("forward", "expected_message"),
    [
        (lambda module, ids: PoolingModel.forward(module, ids) + torch.arange(len(ids))[:, None], "with the batch"),
        (lambda module, ids: PoolingModel.forward(module, ids).detach(), "must not disable gradients"),
        (lambda module, ids: PoolingModel.forward(module, ids) / 0, "NaN or infinite"),
        (lambda module, ids: module.embedding(ids), "one floating-point tensor of scores"),
        (lambda module, ids: PoolingModel.forward(module, ids)[:, :9], "9 scores, which does not fit 30 ids"),
    ],
)
def test_module_that_violates_the_contract_is_rejected(forward, expected_message):
    with pytest.raises(seqaudit.InputError, match=expected_message):
        wrap_module(type("Broken", (PoolingModel,), {"forward": forward})())
