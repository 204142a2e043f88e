"""On a CPU, inference on large tensors overwrites its intermediate results. Passes with gradients never do."""

import pytest
import torch

from seqaudit.models import layers, recurrent, transformer
from seqaudit.models.histories import Histories
from tests.engine.tiny_models import ENCODER_VARIANTS, make_random_sequences, make_tiny_model


@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
def test_in_place_pass_matches_pass_with_gradients(monkeypatch, variant):
    monkeypatch.setattr(layers, "_MIN_IN_PLACE_NORM_ELEMENTS", 1)
    monkeypatch.setattr(transformer, "_CHUNK_ACTIVATIONS", 1)
    monkeypatch.setattr(transformer, "_MIN_CHUNK_ROWS", 2)
    monkeypatch.setattr(recurrent, "_ATTENTION_CHUNK_SIZE", 1)
    model = make_tiny_model(variant)
    network, rows = model.network, list(map(model.items.get_indices, make_random_sequences(model, [1, 2, 3, 5, 7])))
    histories = Histories.from_rows(rows, model.device)
    inputs = network.build_input(histories, int(network.compute_layout(histories.lengths).total_lengths.max()))
    with torch.enable_grad():
        expected = network.encoder(network.embed(inputs.tokens).requires_grad_(), inputs)[0][:, 0].detach()
    torch.testing.assert_close(model.encode(histories), expected, atol=1e-5, rtol=1e-5)
