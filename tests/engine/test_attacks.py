import copy
import json

import numpy as np
import pytest
import torch

import seqaudit
from seqaudit.attacks import planning, runner
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.models.histories import DELETE, INSERT, NO_EDIT, SUBSTITUTE, Histories
from tests.engine.support import assert_exact, get_audit_examples, get_sampled_items, make_hit_sequences
from tests.engine.tiny_models import ENCODER_VARIANTS, make_log, make_random_sequences, make_tiny_model, wrap_network
from tests.oracle import Oracle
from tests.shared import get_shared_path

ARCHITECTURES = ["sasrec", "bert4rec", "narm", "locker"]
ALL_EDITS = ["substitute", "insert", "delete"]


pytestmark = pytest.mark.usefixtures("minimal_negative_items")


@pytest.mark.parametrize("method", ["paper", "simalter", "random", "search", "exact", "auto"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("budget", "edits", "protocol"), [(1, ["substitute"], "full"), (2, ALL_EDITS, "sampled")])
def test_every_edit_is_legal_and_every_rank_replays(architecture, method, budget, edits, protocol):
    model = make_tiny_model(architecture, items=130)
    sequences, oracle = make_hit_sequences(model, [1, 2, 3, 4, 5, 8]), Oracle(model, edits, 0.7)
    fields = {"method": method, "budget": budget, "edits": edits, "protocol": protocol, "queries": 10}
    examples = get_audit_examples(model, sequences, min_similarity=0.7, **fields)
    for example in examples:
        oracle.assert_legal_and_replays(example, get_sampled_items(model, example, protocol))
        gain = (example.clean_rank - example.attacked_rank) * (1 if example.target else -1)
        assert gain > 0 if example.edits else gain == 0
    assert {example.target is None for example in examples if example.edits} == {True, False}


@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
@pytest.mark.parametrize("edits", [["substitute"], ["insert"], ["delete"], ALL_EDITS])
@pytest.mark.parametrize("budget", [1, 2])
def test_exact_matches_brute_force(variant, edits, budget):
    model = make_tiny_model(variant)
    sequences = make_hit_sequences(model, [1, 2, 3, 5, 7])
    assert_exact(model, sequences, budget, edits=edits, min_similarity=0.3 if budget == 1 else 0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"keep_seen": True},
        {"serving_filter": True},
        {"serving_filter": True, "min_similarity": -1},
        {"serving_filter": True, "protocol": "sampled"},
        {"protocol": "sampled", "k": 20},
        {"nearest": 3},
        {"min_similarity": -1, "k": 1},
        {"similarity_from": make_tiny_model(items=120, seed=1)},
    ],
)
def test_exact_matches_brute_force_under_each_option(options):
    model = make_tiny_model(items=120)
    assert_exact(model, make_hit_sequences(model, [1, 2, 3, 4, 4, 5, 6, 9]), edits=ALL_EDITS, **options)


def test_serving_filter_at_budget_two_matches_brute_force():
    model = make_tiny_model()
    sequences = [*make_hit_sequences(model, [2, 3, 6]), ["i0", "i1", "i0", "i0"], ["i2", "i3", "i3"]]
    assert_exact(model, sequences, 2, edits=ALL_EDITS, serving_filter=True, min_similarity=0.6, k=8)


@pytest.mark.parametrize("method", ["paper", "simalter", "random", "search", "exact"])
@pytest.mark.parametrize("constraint", [{"min_similarity": -1}, {"min_similarity": 0.3}, {"nearest": 1}])
@pytest.mark.parametrize(("budget", "edits"), [(1, ["substitute"]), (2, ["substitute", "insert"])])
def test_serving_filter_forbids_injecting_the_ranked_item(method, constraint, budget, edits):
    model = make_tiny_model(items=12)
    threat = {"edits": edits, "serving_filter": True, **constraint}
    sequences = make_hit_sequences(model, [1, 2, 3, 4] * 4)
    examples = get_audit_examples(model, sequences, method=method, budget=budget, queries=10, **threat)
    for example in examples:
        assert (example.target or example.next_item) not in [edit.new for edit in example.edits]
        Oracle(model, **threat).assert_legal_and_replays(example)
    assert {example.target is None for example in examples if example.edits} == {True, False}


@pytest.mark.parametrize("method", ["paper", "simalter", "random", "search", "exact"])
def test_the_only_substitute_is_illegal_if_it_is_the_ranked_item(method):
    model = make_tiny_model()
    [next_item] = Oracle(model, nearest=1).list_substitutes("i0")
    report = seqaudit.audit(model, make_log([["i0", next_item]]), method=method, nearest=1, serving_filter=True)
    assert "no_legal_edits" in {finding.code for finding in report.findings}


def test_simalter_selects_the_next_most_similar_item_if_the_target_is_forbidden():
    model = make_tiny_model()
    fields = {"target": "i5", "method": "simalter", "min_similarity": -1, "serving_filter": True}
    results = [seqaudit.attack(model, [item], **fields) for item in model.items.ids[6:]]
    assert {edit.new for result in results for edit in result.edits} <= set(
        Oracle(model, nearest=2).list_substitutes("i5")
    )
    assert any(result.edits for result in results)


def test_runner_rejects_injection_of_the_ranked_item(monkeypatch):
    model = make_tiny_model()
    edits = torch.tensor([[[(SUBSTITUTE, 0, 3)]]], device=model.device)
    monkeypatch.setitem(runner.METHODS, "random", lambda *_: edits)
    with pytest.raises(SeqauditError, match="injects the ranked item"):
        seqaudit.attack(model, ["i0"], next_item="i3", method="random", min_similarity=-1, serving_filter=True)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("k", [10, 100])
def test_exact_matches_the_authors_brute_force(architecture, k):
    directory = get_shared_path(f"checkpoints/paper-{architecture}-beauty")
    model = seqaudit.load_model(directory / "model.pth", settings={"max_len": 50})
    cases = json.loads((directory / "worst_case.json").read_text())["cases"]
    log = make_log([[*case["history"], case["next_item"]] for case in cases])
    report = seqaudit.audit(model, log, method="exact", k=k, target=list(cases[0]["targets"]), examples="all")
    assert len(report.examples) == 4 * len(cases)
    for example in report.examples:
        case = cases[int(example.user[1:])]
        expected = case["targets"][example.target]["best_rank"] if example.target else case["worst_rank"]
        assert min(example.attacked_rank, k + 1) == min(expected, k + 1)


@pytest.mark.parametrize("target", [None, "i5"])
@pytest.mark.parametrize("candidates", [1, 4])
def test_paper_method_matches_reference_implementation(target, candidates):
    model = make_tiny_model(items=200, max_len=6)
    network, oracle, sign, edited_count = model.network, Oracle(model), 1 if target else -1, 0

    def compute_log_probabilities(history):
        encoder_input = network.build_input(
            Histories.from_rows([model.items.get_indices(history)], model.device), len(history)
        )
        x = network.embed(encoder_input.tokens).requires_grad_()
        return model.compute_scores(network.encoder(x, encoder_input)[0][:, 0])[0].log_softmax(0), x

    for history in make_random_sequences(model, [2, 3, 4, 5, 6] * 3):
        result = seqaudit.attack(model, history, method="paper", target=target, candidates=candidates)
        clean, x = compute_log_probabilities(history)
        gradient = torch.autograd.grad(-sign * clean[oracle.get_index(target) if target else clean.argmax()], x)[0][0]
        position = int(gradient.norm(dim=1).argmax())
        perturbed = (x[0, position] - gradient[position].sign()).detach().cpu().numpy()
        ordered = sorted(
            oracle.list_substitutes(history[position]),
            key=lambda item: -oracle.unit_embeddings[oracle.get_index(item)] @ perturbed,
        )
        candidate_histories = [
            oracle.apply_edits(history, [("substitute", position, item)]) for item in ordered[:candidates]
        ]
        ranked = oracle.get_index(target or result.next_item)
        expected_history = max(
            candidate_histories, key=lambda polluted: sign * compute_log_probabilities(polluted)[0][ranked]
        )
        assert not result.edits or result.polluted == expected_history
        edited_count += bool(result.edits)
    assert edited_count > 5


def test_ties_count_against_the_ranked_item():
    network = copy.deepcopy(make_tiny_model().network)
    network.tokens[1:4] = network.tokens[0]
    model = wrap_network(network, make_tiny_model().items.ids)
    result = seqaudit.attack(model, ["i9", "i10"], target="i2", method="exact", min_similarity=-1)
    assert result.attacked_rank == Oracle(model, min_similarity=-1).find_extreme_rank(["i9", "i10"], "i2", 1, True) >= 4


def test_search_works_without_gradients(monkeypatch):
    model = copy.copy(make_tiny_model(items=400))
    model.has_gradients = False
    monkeypatch.setattr(model, "compute_input_gradients", None)
    sequences = make_hit_sequences(model, [3, 4, 5, 6] * 5)
    fields = {"targets": 0, "k": 30, "queries": 20, "edits": ALL_EDITS}
    search_report, exact = (
        seqaudit.audit(model, make_log(sequences), method=method, **fields) for method in ("search", "exact")
    )
    assert search_report.results[0].exact_share == 0
    assert search_report.results[0].ndcg.delta < 0.8 * exact.results[0].ndcg.delta < search_report.results[1].ndcg.delta


def test_cached_similarity_does_not_change_results():
    cached_model = make_tiny_model(items=400)
    for index, history in enumerate(make_random_sequences(cached_model, [3] * 6)):
        constraint = {"min_similarity": 0.8} if index < 3 else {"nearest": 2}
        uncached_model = wrap_network(cached_model.network, cached_model.items.ids)
        assert seqaudit.attack(cached_model, history, **constraint) == seqaudit.attack(
            uncached_model, history, **constraint
        )


@pytest.mark.parametrize("method", ["paper", "exact"])
@pytest.mark.parametrize("fields", [{}, {"budget": 2}, {"serving_filter": True}, {"protocol": "sampled"}])
def test_a_single_history_gets_the_same_attack_as_in_a_batch(method, fields):
    model = make_tiny_model("sasrec")
    sequences = make_random_sequences(model, [1, 2, 5, 9])
    for goal in "next_item", "target":
        spec = {"method": method, "nearest": 3, "k": 3, goal: model.items.ids[4], **fields}
        expected = seqaudit.attack(model, sequences=sequences, **spec).results
        assert [seqaudit.attack(model, sequence, **spec) for sequence in sequences] == expected


def test_auto_selects_the_method_by_estimated_flops():
    model = make_tiny_model(items=400)
    history = make_random_sequences(model, [5])[0]
    assert seqaudit.attack(model, history, queries=10).exact
    assert not seqaudit.attack(model, history, queries=10, exact_limit=0.001).exact


def test_exact_rejects_a_budget_that_exceeds_max_candidates():
    with pytest.raises(InputError, match=r"would try 1,656 .* Use method search"):
        seqaudit.attack(
            make_tiny_model(), ["i1", "i2", "i3"], method="exact", budget=2, min_similarity=-1, max_candidates=1000
        )


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([(SUBSTITUTE, 6, 6), (NO_EDIT, 0, 0)], "with itself"),
        ([(SUBSTITUTE, 6, 20), (NO_EDIT, 0, 0)], "similarity rule"),
        ([(INSERT, 7, 20), (NO_EDIT, 0, 0)], "similarity rule"),
        ([(INSERT, 7, 24), (NO_EDIT, 0, 0)], "unknown item"),
        ([(DELETE, 1, 0), (NO_EDIT, 0, 0)], "outside the window"),
        ([(DELETE, 7, 0), (NO_EDIT, 0, 0)], "outside the window"),
        ([(DELETE, 4, 0), (DELETE, 4, 0)], "one position twice"),
        ([(DELETE, 5, 0), (DELETE, 4, 0)], "out of order"),
        ([(DELETE, 3, 0), (DELETE, 4, 0), (DELETE, 5, 0)], "exceeds the budget"),
    ],
)
def test_runner_rejects_illegal_edits(monkeypatch, edits, message):
    model = make_tiny_model()
    monkeypatch.setitem(runner.METHODS, "random", lambda *_: torch.tensor([[edits]], device=model.device))
    history = [f"i{index}" for index in range(7)]
    with pytest.raises(SeqauditError, match=message):
        seqaudit.attack(model, history, method="random", budget=2, edits=ALL_EDITS, min_similarity=0.99)


@pytest.mark.parametrize("method", ["paper", "random", "search", "exact"])
def test_results_are_independent_of_batch_size_and_out_of_memory_retries(monkeypatch, method):
    model = make_tiny_model(items=130)
    sequences = make_hit_sequences(model, np.arange(30) % 7 + 1)
    fields = {"method": method, "edits": ALL_EDITS, "queries": 20, "budget": 1 if method == "exact" else 2}
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _count: None)  # the runner would "restore" the patched count
    expected = get_audit_examples(model, sequences, **fields)
    monkeypatch.setattr(model, "is_thread_safe", False)
    monkeypatch.setattr(planning, "BATCH_POSITIONS", 300)
    propose = runner.METHODS[method]

    def propose_with_memory_limit(batch, budget):
        if len(batch.evaluation_batch) > 2:
            raise torch.OutOfMemoryError
        return propose(batch, budget)

    monkeypatch.setitem(runner.METHODS, method, propose_with_memory_limit)
    assert get_audit_examples(model, sequences, **fields) == expected


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_tensor_is_created_on_the_model_device(architecture, monkeypatch):
    """A tensor created without a device goes to `meta` here, as it would go to the CPU with a GPU model."""
    monkeypatch.setattr("seqaudit.operations.audit.surveys.PROMOTABLE_ITEM_COUNT", 2)
    model = make_tiny_model(architecture, items=130)
    log = make_log(make_hit_sequences(model, [2, 3, 5, 8]))
    fields = {"edits": ALL_EDITS, "controls": ["paper", "simalter"], "budget": [1, 2], "queries": 10, "targets": "all"}
    for extra_fields in (
        {"exact_limit": 1},
        {"exact_limit": 0, "protocol": "sampled", "serving_filter": True, "label": "top"},
    ):
        expected = seqaudit.audit(model, log, **fields, **extra_fields)
        with torch.device("meta"):
            assert seqaudit.audit(model, log, **fields, **extra_fields).results == expected.results
