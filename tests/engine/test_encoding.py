"""The optimized encoding paths agree with a full forward pass."""

import copy
from dataclasses import replace

import pytest
import torch

from seqaudit.attacks.edit_space import EditSpace
from seqaudit.attacks.similarity import Similarity
from seqaudit.attacks.threat import EDIT_KINDS, Threat
from seqaudit.core.errors import InputError
from seqaudit.evaluation.ranking import select_top_k
from seqaudit.models import forward_passes, network_recommender, recurrent, substitution_passes
from seqaudit.models.histories import DELETE, INSERT, NO_EDIT, Histories, pad_histories, pad_timestamps, wrap_unedited
from seqaudit.models.layers import ACTIVATIONS, linear
from tests.engine.test_guard import AttackCase
from tests.engine.tiny_models import (
    ENCODER_VARIANTS,
    TIME_VARIANTS,
    make_random_sequences,
    make_random_timestamps,
    make_tiny_model,
)
from tests.oracle import Oracle

ALL_VARIANTS = ENCODER_VARIANTS | TIME_VARIANTS


@pytest.fixture(autouse=True)
def always_reuse_prefixes(monkeypatch):
    monkeypatch.setattr(forward_passes, "_MIN_PREFIX_POSITIONS", 0)
    monkeypatch.setattr(network_recommender, "_MIN_TILED_ATTACKS", 1)
    monkeypatch.setattr(substitution_passes, "_MIN_SUBSTITUTES_PER_ITEM", 0)


def build_histories(model, sequences):
    rows = [model.items.get_indices(sequence) for sequence in sequences]
    if not model.uses_timestamps:
        return Histories.from_rows(rows, model.device)
    times = [make_random_timestamps(len(row) + 1, seed=len(row)) for row in rows]
    return Histories.from_rows(rows, model.device, [row[:-1] for row in times], [row[-1] for row in times])


def enumerate_all_attacks(model, histories, budget):
    edit_space = EditSpace(model, histories, Threat(EDIT_KINDS, Similarity(model, 0.6)))
    users = torch.arange(len(histories), device=model.device)
    return edit_space, list(
        edit_space.enumerate_attacks(users, users * 0, users * 0 + edit_space.site_count, budget, 500)
    )


def materialize_histories(edited):
    return [row[:length] for row, length in zip(pad_histories(edited).tolist(), edited.lengths.tolist(), strict=True)]


def apply_timed_edits(edited):
    """Return the edited histories with their timestamps, by applying the edits to lists of events."""
    clean_rows, clean_times = materialize_histories(edited.clean), pad_timestamps(edited.clean).tolist()
    rows, times, query_times = [], [], []
    for user, edits in zip(edited.user_indices.tolist(), edited.edits.tolist(), strict=True):
        events = list(zip(clean_rows[user], clean_times[user], strict=False))
        for op, position, item in reversed(edits):
            if op != NO_EDIT:
                new_events = [] if op == DELETE else [(item, clean_times[user][position])]
                events[position : position + (op != INSERT)] = new_events
        rows.append([item for item, _ in events])
        times.append([time for _, time in events])
        query_times.append(clean_times[user][-1])
    return Histories.from_rows(rows, edited.edits.device, times, query_times)


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_states_are_independent_of_batching(variant):
    model = make_tiny_model(variant)
    sequences = make_random_sequences(model, [1, 2, 3, 4, 5, 6, 9])
    unbatched = torch.cat([model.encode(build_histories(model, [sequence])) for sequence in sequences])
    torch.testing.assert_close(model.encode(build_histories(model, sequences)), unbatched, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_prefix_cache_matches_full_forward_pass(variant):
    model = make_tiny_model(variant)
    histories = build_histories(model, make_random_sequences(model, [1, 2, 4, 5, 7]))
    clean = model.encode_with_cache(histories)
    for edited in enumerate_all_attacks(model, histories, 2)[1]:
        if model.uses_timestamps:
            expected = model.encode(apply_timed_edits(edited))
        else:
            expected = model.encode(Histories.from_rows(materialize_histories(edited), model.device))
        torch.testing.assert_close(model.encode_edited(edited, clean), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
def test_substitution_encoder_matches_full_forward_pass(variant):
    model = make_tiny_model(variant, items=150, max_len=9)
    histories = build_histories(model, make_random_sequences(model, [1, 2, 3, 7, 8, 9, 14]))
    edit_space = EditSpace(model, histories, Threat(["substitute"], Similarity(model, 0.0)))
    users = torch.arange(len(histories), device=model.device)
    (edited,) = edit_space.enumerate_attacks(users, users * 0, users * 0 + edit_space.site_count, 1, 10_000)
    shuffled = edited[torch.randperm(len(edited), generator=torch.Generator().manual_seed(0))]
    actual = model.encode_edited(shuffled, model.encode_with_cache(histories))
    torch.testing.assert_close(actual, model.encode(shuffled), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_last_position_output_matches_all_positions_output(variant):
    model = make_tiny_model(variant)
    histories, network = build_histories(model, make_random_sequences(model, [1, 2, 4, 9])), model.network
    inputs = network.build_input(histories, network.settings.max_len)
    all_states, _ = network.encoder(network.embed(inputs.tokens), inputs, all_positions=True)
    torch.testing.assert_close(model.encode(histories), inputs.select_last(all_states)[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["sasrec", "bert4rec", "oldest dropped"])
def test_attack_enumeration_and_count_match_oracle(variant):
    model = make_tiny_model(variant)
    sequences = make_random_sequences(model, [3, 7])
    edit_space, chunks = enumerate_all_attacks(model, build_histories(model, sequences), 2)
    for user, sequence in enumerate(sequences):
        rows = [
            row
            for chunk in chunks
            for row, user_index in zip(materialize_histories(chunk), chunk.user_indices, strict=True)
            if user_index == user
        ]
        enumerated = {tuple(model.items.get_ids(row)) for row in rows} | {tuple(sequence)}
        assert enumerated == set(map(tuple, Oracle(model, EDIT_KINDS, 0.6).list_reachable_histories(sequence, 2)))
        assert edit_space.count_attacks(2)[user].sum() == len(rows)


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_input_gradients_match_embedding_table_gradients(variant):
    model = make_tiny_model(variant)
    histories = build_histories(model, map(model.items.get_ids, [[3, 1, 4, 5, 9, 2, 6], [7, 8, 10]]))
    directions = torch.linspace(-1, 1, 16, device=model.device).view(2, 8)
    end_offsets = torch.tensor([[0, 2], [1, 0]], device=model.device)
    actual = model.compute_input_gradients(
        wrap_unedited(histories),
        model.encode_with_cache(histories),
        torch.stack([-directions, directions], 1),
        end_offsets,
    )[:, 1]

    network = model.network
    table = network.tokens.clone().requires_grad_()
    inputs = network.build_input(histories, network.settings.max_len)
    (network.encoder(table[inputs.tokens], inputs)[0][:, 0] * directions).sum().backward()
    torch.testing.assert_close(actual, table.grad[torch.tensor([[6, 9], [8, 10]])], atol=1e-4, rtol=1e-4)


def test_chunked_narm_attention_preserves_gradients(monkeypatch):
    model, gradients = make_tiny_model("narm"), []
    inputs = model.network.build_input(build_histories(model, make_random_sequences(model, [2, 5])), 5)
    for chunk_size in (10**6, 1):
        monkeypatch.setattr(recurrent, "_TRAINING_ATTENTION_CHUNK_SIZE", chunk_size)
        network = copy.deepcopy(model.network).train().requires_grad_()
        network.encoder(network.embed(inputs.tokens), inputs, all_positions=True)[0].square().sum().backward()
        gradients.append([weight.grad for weight in network.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_matches_reference(activation):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(7, 101, 64), torch.randn(256, 64) / 8, torch.randn(256)
    with torch.no_grad():
        actual = linear(x, weight, bias, activation)
    torch.testing.assert_close(actual, ACTIVATIONS[activation](x @ weight.T + bias), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("width", "k"), [(5, 10), (3001, 1), (3001, 10), (40_000, 100)])
def test_select_top_k_matches_torch_topk(width, k):
    torch.manual_seed(0)
    scores = torch.randn(9, width)
    scores[0, -1] = 9
    values, columns = select_top_k(scores, k)
    assert torch.equal(values, scores.topk(min(k, width)).values)
    assert torch.equal(values, scores.gather(1, columns))


@pytest.mark.parametrize("variant", TIME_VARIANTS)
@pytest.mark.parametrize(
    ("edits", "budget"),
    [*(([kind], 1) for kind in ("substitute", "insert", "delete", "append")), (["substitute", "insert", "delete"], 2)],
)
def test_time_aware_exact_attacks_match_brute_force(variant, edits, budget):
    lengths = [1, 2, 5, 7] if budget == 1 else [2, 6]
    case = AttackCase(make_tiny_model(variant), lengths, edits=edits, nearest=3 // budget, guard_depth=0)
    case.assert_exact(budget)


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_a_retained_graph_gives_the_same_states_and_gradients_as_a_padded_batch(variant):
    model = make_tiny_model(variant)
    histories = build_histories(model, make_random_sequences(model, [1, 3, 30]))
    directions = torch.linspace(-1, 1, 8, device=model.device).expand(3, 1, 8)
    end_offsets = torch.arange(3, device=model.device).expand(3, -1)
    clean = model.encode_with_cache(histories)
    expected = model.compute_input_gradients(wrap_unedited(histories), clean, directions, end_offsets)
    for rows in (slice(row, row + 1) for row in range(3)):
        encoded = model.encode_with_graph(histories[rows])
        assert encoded.graph is not None
        actual = model.compute_input_gradients(
            wrap_unedited(histories[rows]), encoded, directions[rows], end_offsets[rows]
        )
        torch.testing.assert_close(encoded.states, clean.states[rows], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(actual, expected[rows], atol=1e-4, rtol=1e-4)


def test_time_aware_gradients_are_independent_of_the_prefix_cache():
    model = make_tiny_model("hstu time")
    histories = build_histories(model, make_random_sequences(model, [3, 7]))
    edited = enumerate_all_attacks(model, histories, 2)[1][-1]
    rebuilt = apply_timed_edits(edited)
    directions = torch.linspace(-1, 1, 8, device=model.device).expand(len(edited), 1, 8)
    end_offsets = edited.user_indices.new_zeros(len(edited), 1)
    actual = model.compute_input_gradients(edited, model.encode_with_cache(histories), directions, end_offsets)
    expected = model.compute_input_gradients(
        wrap_unedited(rebuilt), model.encode_with_cache(rebuilt), directions, end_offsets
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_slicing_histories_preserves_timestamps():
    start = 1_700_000_001  # not representable in float32
    histories = Histories.from_rows(
        [[1], [2, 3, 4]], torch.device("cpu"), [[start], [start, start + 1, start + 3]], [start, start + 7]
    )[1:]
    lengths = torch.tensor([2])
    assert (pad_timestamps(histories.keep_newest(lengths)) - start).tolist() == [[1, 3, 7]]
    assert (pad_timestamps(histories.keep_oldest(lengths)) - start).tolist() == [[0, 1, 3]]
    with pytest.raises(ValueError, match="timestamps must be a float64 tensor"):
        replace(histories, timestamps=histories.timestamps.float())


def test_time_aware_model_rejects_histories_without_timestamps():
    model = make_tiny_model("hstu time")
    with pytest.raises(InputError, match="requires a timestamp for each event"):
        model.encode(Histories.from_rows([[1, 2]], model.device))


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_only_new_options_require_file_format_3(variant):
    settings = make_tiny_model(variant).network.settings
    is_new = variant.split()[0] in ("gpt2", "llama", "esasrec", "hstu")
    assert settings.file_format == 2 + is_new
    assert type(settings).parse(settings.model_dump()) == settings
    assert is_new or not {"rotary", "start_token", "untied_output"} & settings.model_dump().keys()
