import numpy as np
import pytest
import torch

from seqaudit.data.columns import RatingOptions
from seqaudit.data.reading import read_rows
from seqaudit.data.spec import DataSpec
from seqaudit.data.synthetic import write_synthetic_log
from seqaudit.operations.debug_data.als import ExplicitAls, Factors, ImplicitAls
from seqaudit.operations.debug_data.descent import NEGATIVE_COUNT, PairwiseLoss
from seqaudit.operations.debug_data.spec import MAX_ROWS, DebugSpec
from seqaudit.operations.debug_data.split import split_log
from tests.debug_data.support import make_small_problem, to_dense
from tests.shared import get_shared_path

LAMBDA = 0.1
parametrize_modes = pytest.mark.parametrize(
    "als", [als_class(3, LAMBDA, 5, 0) for als_class in (ExplicitAls, ImplicitAls)], ids=repr
)


def sample_values(pairs):
    return 0.2 + 5 * torch.rand(len(pairs), dtype=torch.float64)


def build_dense_problem(als, pairs, values):
    ones = torch.ones_like(values)
    if isinstance(als, ExplicitAls):
        return to_dense(pairs, ones), to_dense(pairs, values)
    return to_dense(pairs, values, 1.0), to_dense(pairs, ones)


def compute_dense_loss(als, model, pairs, values):
    weights, targets = build_dense_problem(als, pairs, values)
    return (weights * (model.users @ model.items.T - targets) ** 2).sum(1)


def compute_dense_half_steps(als, model, pairs, values):
    """Solve the user and item ridge regressions row by row, each against the other fixed factors of `model`."""

    def solve_ridge(weights, targets, fixed_factors):
        penalty = LAMBDA * torch.eye(3, dtype=torch.float64)
        rows = zip(weights, targets, strict=True)
        return torch.stack(
            [(fixed_factors.T * w @ fixed_factors + penalty).inverse() @ (fixed_factors.T @ (w * t)) for w, t in rows]
        )

    weights, targets = build_dense_problem(als, pairs, values)
    return Factors(solve_ridge(weights, targets, model.items), solve_ridge(weights.T, targets.T, model.users))


@parametrize_modes
@pytest.mark.parametrize("chunk_size", [40, 10**6])
def test_half_step_matches_row_wise_ridge_regression(als, chunk_size, monkeypatch):
    monkeypatch.setattr("seqaudit.operations.debug_data.als._ELEMENT_CHUNK_SIZE", chunk_size)
    training, _, model = make_small_problem()
    values = sample_values(training)
    actual = [
        als.create_half_step(layout, values)(fixed_factors)
        for layout, fixed_factors in zip(training.csr_layouts, model[::-1], strict=True)
    ]
    torch.testing.assert_close(Factors(*actual), compute_dense_half_steps(als, model, training, values))


@parametrize_modes
def test_the_loss_and_its_gradient_match_the_dense_ones(als):
    _, held_out, model = make_small_problem()
    values = sample_values(held_out)
    leaves = Factors(*(factors.clone().requires_grad_() for factors in model))
    losses = compute_dense_loss(als, leaves, held_out, values)
    torch.testing.assert_close(als.compute_squared_errors(model, held_out, values)[0], losses)
    torch.testing.assert_close(
        tuple(als.compute_loss_gradient(model, held_out, values)), torch.autograd.grad(losses.sum(), leaves)
    )


@parametrize_modes
def test_gradients_match_finite_differences_of_the_half_steps(als):
    training, held_out, _ = make_small_problem()
    values, held_out_values, step = sample_values(training), sample_values(held_out), 1e-6
    # The gradient is exact only at an optimum, which is a fixed point of both half steps.
    model = type(als)(3, LAMBDA, 3000, 0).fit(training, values)

    def compute_loss(perturbed_values):
        return compute_dense_loss(
            als, compute_dense_half_steps(als, model, training, perturbed_values), held_out, held_out_values
        ).sum()

    perturbations = step * torch.eye(len(values), dtype=torch.float64)
    expected = torch.stack(
        [
            (compute_loss(values + perturbation) - compute_loss(values - perturbation)) / (2 * step)
            for perturbation in perturbations
        ]
    )
    actual = als.compute_value_gradient(
        training, values, model, als.compute_loss_gradient(model, held_out, held_out_values)
    )
    assert expected.abs().median() > 0.01
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_the_pairwise_gradient_matches_autograd():
    training, held_out, model = make_small_problem()
    observed = to_dense(training, torch.ones(len(training)).double()) + to_dense(
        held_out, torch.ones(len(held_out)).double()
    )
    loss = PairwiseLoss(temperature=0.7, weight=3, observed_keys=observed.flatten().nonzero()[:, 0])
    negatives = torch.from_numpy(
        np.random.default_rng(1).integers(held_out.shape[1], size=(NEGATIVE_COUNT, len(held_out)))
    )
    leaves = Factors(*(factors.clone().requires_grad_() for factors in model))
    scores = leaves.users @ leaves.items.T
    terms = torch.nn.functional.softplus(
        (scores[held_out.users, negatives] - scores[held_out.users, held_out.items]) / 0.7
    )
    expected = torch.autograd.grad(3 * (terms * (1 - observed[held_out.users, negatives])).mean(0).sum(), leaves)
    torch.testing.assert_close(tuple(loss.compute_gradient(model, held_out, np.random.default_rng(1))), expected)


@pytest.mark.parametrize("name", ["generated", "ml-100k.inter"])
def test_implicit_als_loss_matches_the_implicit_library(name, tmp_path):
    library = pytest.importorskip("implicit.cpu.als")
    from scipy.sparse import csr_matrix

    path = tmp_path / "log.csv" if name == "generated" else get_shared_path(f"data/{name}")
    if name == "generated":
        write_synthetic_log(path, user_count=600)
    rows = read_rows(path, DataSpec(), RatingOptions(), MAX_ROWS)
    training = split_log(rows, "implicit", DebugSpec(), torch.device("cpu")).training
    pairs, values, als = training.pairs, training.values, ImplicitAls(10, LAMBDA, 15, 0)
    reference = library.AlternatingLeastSquares(10, LAMBDA, iterations=15, num_threads=1, random_state=0)
    reference.fit(csr_matrix(to_dense(pairs, values).numpy()), show_progress=False)

    def compute_loss(model):
        return float(
            compute_dense_loss(als, model, pairs, values).sum()
            + LAMBDA * sum(factors.square().sum() for factors in model)
        )

    expected = compute_loss(
        Factors(torch.tensor(reference.user_factors).double(), torch.tensor(reference.item_factors).double())
    )
    assert compute_loss(als.fit(pairs, values)) == pytest.approx(expected, rel=0.01)
