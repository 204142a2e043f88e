"""Alternating least squares over sparse user-item pairs, and loss gradients with respect to the training values.

A value is a rating (explicit) or the confidence of a relevant pair (implicit). All arithmetic is in float64:
with a small lambda, a popular item's normal equations are too ill-conditioned for float32.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqaudit.core.errors import InputError
from seqaudit.models.chunking import scale_chunk_size

_ELEMENT_CHUNK_SIZE = 400_000

# Trigger torch's once-per-process CSR beta warning here, because warning filters are not thread-safe and fits run on
# worker threads.
with warnings.catch_warnings(action="ignore", category=UserWarning):
    torch.zeros(1, 1).to_sparse_csr()


class Factors(NamedTuple):
    """One vector per user and per item: a model, or a gradient with respect to a model."""

    users: Tensor
    items: Tensor


@dataclass(frozen=True)
class CsrLayout:
    """The CSR structure of the pairs, with either users or items as rows."""

    row_offsets: Tensor
    column_indices: Tensor
    order: Tensor  # the permutation from pair order to CSR order
    shape: tuple[int, int]

    def build_matrix(self, values: Tensor) -> Tensor:
        return self.build_blocks(values, self.shape[0])[0]

    def build_blocks(self, values: Tensor, block_rows: int) -> list[Tensor]:
        """Return the CSR matrix of `values`, split into blocks of `block_rows` rows."""
        sorted_values, blocks = values.index_select(0, self.order), []
        for start in range(0, self.shape[0], block_rows):
            row_offsets = self.row_offsets[start : start + block_rows + 1]
            span, shape = slice(int(row_offsets[0]), int(row_offsets[-1])), (len(row_offsets) - 1, self.shape[1])
            csr_arrays = row_offsets - span.start, self.column_indices[span], sorted_values[span]
            blocks.append(torch.sparse_csr_tensor(*csr_arrays, shape, check_invariants=False))
        return blocks


@dataclass(frozen=True)
class Pairs:
    """Distinct user-item pairs, sorted by user and then by item."""

    users: Tensor
    items: Tensor
    shape: tuple[int, int]

    def __len__(self) -> int:
        return len(self.users)

    def select(self, mask: Tensor) -> "Pairs":
        return Pairs(self.users[mask], self.items[mask], self.shape)

    @property
    def keys(self) -> Tensor:
        """Each pair's flat index in the user-item matrix, in ascending order."""
        return self.users * self.shape[1] + self.items

    @cached_property
    def csr_layouts(self) -> tuple[CsrLayout, CsrLayout]:
        return _build_csr_layout(self.users, self.items, self.shape), _build_csr_layout(
            self.items, self.users, self.shape[::-1]
        )

    def compute_scores(self, model: Factors) -> Tensor:
        return compute_pair_scores(model, self.users, self.items)

    def sum_by_user(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.shape[0]).index_add_(0, self.users, values)

    def backpropagate(self, score_gradient: Tensor, model: Factors) -> Factors:
        """Return a loss's gradient with respect to `model`, given its gradient with respect to the pairs' scores."""
        by_user, by_item = self.csr_layouts
        return Factors(
            by_user.build_matrix(score_gradient) @ model.items, by_item.build_matrix(score_gradient) @ model.users
        )


def compute_chunk_size(elements_per_row: int, device: torch.device) -> int:
    return max(1, scale_chunk_size(_ELEMENT_CHUNK_SIZE, device) // elements_per_row)


def compute_pair_scores(model: Factors, users: Tensor, items: Tensor) -> Tensor:
    chunk_size = compute_chunk_size(model.users.shape[1], users.device)
    chunks = zip(users.split(chunk_size), items.split(chunk_size), strict=True)
    return torch.cat(
        [torch.linalg.vecdot(model.users.index_select(0, u), model.items.index_select(0, i)) for u, i in chunks]
    )


def _build_csr_layout(row_indices: Tensor, column_indices: Tensor, shape: tuple[int, int]) -> CsrLayout:
    sorted_rows, order = row_indices.int().sort(stable=True)
    bounds = torch.arange(shape[0] + 1, dtype=torch.int32, device=row_indices.device)
    return CsrLayout(torch.searchsorted(sorted_rows, bounds, out_int32=True), column_indices[order].int(), order, shape)


@dataclass(frozen=True)
class Als(ABC):
    # After few sweeps the penalty still depends on this scale, so each mode uses its conventional value.
    init_scale: ClassVar[float]

    factors: int
    regularization: float
    sweeps: int
    seed: int

    def fit(self, pairs: Pairs, values: Tensor, check_cancelled: Callable[[], None] = lambda: None) -> Factors:
        """Fit the factors to `values`. The initialization depends only on `seed`, so fits differ only by their data."""
        initial_items = self.init_scale * np.random.default_rng(self.seed).random((pairs.shape[1], self.factors))
        items = torch.from_numpy(initial_items).to(values.device)
        solve_users, solve_items = (self.create_half_step(layout, values) for layout in pairs.csr_layouts)
        for _ in range(self.sweeps):
            users = solve_users(items)
            items = solve_items(users)
            check_cancelled()
        if not (users.isfinite().all() & items.isfinite().all()):
            raise InputError(
                f"ALS does not converge with regularization={self.regularization:g}. Increase --regularization"
            )
        return Factors(users, items)

    def create_half_step(self, layout: CsrLayout, values: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that maps the fixed factors of the columns to the optimal factors of the rows."""
        weights, targets = self._build_blocks(layout, self._compute_weights(values)), self._build_blocks(layout, values)
        return lambda fixed_factors: self._solve_normal_equations(
            weights, fixed_factors, (block @ fixed_factors for block in targets)
        )

    def compute_value_gradient(self, pairs: Pairs, values: Tensor, model: Factors, loss_gradient: Factors) -> Tensor:
        """Return a loss's gradient with respect to `values`, by implicit differentiation of each half step.

        A user's vector u solves A u = b, and its derivative with respect to the value of the pair with item v is
        `_compute_sensitivity` * A^-1 v. One solve per user, of A against `loss_gradient`, therefore covers all of that
        user's pairs. Items are symmetric.
        """

        def solve_adjoint(layout: CsrLayout, fixed_factors: Tensor, gradient: Tensor) -> Tensor:
            weights = self._build_blocks(layout, self._compute_weights(values))
            return self._solve_normal_equations(
                weights, fixed_factors, gradient.split([len(block) for block in weights])
            )

        by_user, by_item = pairs.csr_layouts
        user_adjoint = Factors(solve_adjoint(by_user, model.items, loss_gradient.users), model.items)
        item_adjoint = Factors(model.users, solve_adjoint(by_item, model.users, loss_gradient.items))
        return self._compute_sensitivity(pairs, model) * (
            pairs.compute_scores(user_adjoint) + pairs.compute_scores(item_adjoint)
        )

    def _build_blocks(self, layout: CsrLayout, values: Tensor) -> list[Tensor]:
        """Return CSR blocks small enough that their normal equations fit in the CPU cache."""
        return layout.build_blocks(values, compute_chunk_size(self.factors**2, values.device))

    def _solve_normal_equations(
        self, weights: list[Tensor], fixed_factors: Tensor, right_hand_sides: Iterable[Tensor]
    ) -> Tensor:
        """Solve each row's normal equations. One sparse product sums the outer products of all pairs in a block."""
        triu_rows, triu_columns, unpack_indices = _get_triangle_indices(self.factors, fixed_factors.device)
        products = _allocate_matrix((len(fixed_factors), len(triu_rows)), fixed_factors)
        chunk_size = compute_chunk_size(2 * len(triu_rows), fixed_factors.device)
        for vectors, output in zip(fixed_factors.split(chunk_size), products.split(chunk_size), strict=True):
            columns = vectors.T.contiguous()
            output.copy_(columns.index_select(0, triu_rows).mul_(columns.index_select(0, triu_columns)).T)
        shared_term = (
            self._compute_unobserved_term(products) + self.regularization * (triu_rows == triu_columns).double()
        )
        block_sizes = [len(block) for block in weights]
        solutions = _allocate_matrix((sum(block_sizes), self.factors), fixed_factors)
        for block, right_hand_side, output in zip(weights, right_hand_sides, solutions.split(block_sizes), strict=True):
            packed = torch.addmm(shared_term, block, products)
            matrices = packed.gather(1, unpack_indices.expand(len(packed), -1)).view(-1, self.factors, self.factors)
            output.copy_(torch.linalg.solve_ex(matrices.mT, right_hand_side).result)
        return solutions

    @abstractmethod
    def _compute_weights(self, values: Tensor) -> Tensor:
        """Return the weight of each pair's outer product, in addition to the unobserved term."""

    @abstractmethod
    def _compute_unobserved_term(self, products: Tensor) -> Tensor | float:
        """Return the term that unobserved pairs add to every row's normal matrix."""

    @abstractmethod
    def _compute_sensitivity(self, pairs: Pairs, model: Factors) -> Tensor | float:
        """Return each pair's scalar factor in the derivative of the solution (see `compute_value_gradient`)."""

    @abstractmethod
    def compute_squared_errors(self, model: Factors, pairs: Pairs, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each user's unregularized loss on `pairs`, and the number of terms in it."""

    @abstractmethod
    def compute_loss_gradient(self, model: Factors, pairs: Pairs, values: Tensor) -> Factors:
        """Return the gradient of the sum of `compute_squared_errors` with respect to `model`."""

    @abstractmethod
    def compute_residuals(self, model: Factors, pairs: Pairs, values: Tensor) -> Tensor:
        """Return each pair's score minus its target."""


class ExplicitAls(Als):
    """Minimizes the squared error of the observed ratings."""

    init_scale = 0.1

    def _compute_weights(self, values: Tensor) -> Tensor:
        return torch.ones_like(values)

    def _compute_unobserved_term(self, products: Tensor) -> float:
        return 0

    def _compute_sensitivity(self, pairs: Pairs, model: Factors) -> float:
        return 1

    def compute_squared_errors(self, model: Factors, pairs: Pairs, values: Tensor) -> tuple[Tensor, Tensor]:
        errors = self.compute_residuals(model, pairs, values) ** 2
        return pairs.sum_by_user(errors), pairs.sum_by_user(torch.ones_like(errors))

    def compute_loss_gradient(self, model: Factors, pairs: Pairs, values: Tensor) -> Factors:
        return pairs.backpropagate(2 * self.compute_residuals(model, pairs, values), model)

    def compute_residuals(self, model: Factors, pairs: Pairs, values: Tensor) -> Tensor:
        return pairs.compute_scores(model) - values


class ImplicitAls(Als):
    """Hu, Koren and Volinsky's model: observed pairs have target 1 and their confidence as weight.

    All other pairs have target 0 and weight 1.
    """

    init_scale = 0.01

    def _compute_weights(self, values: Tensor) -> Tensor:
        return values - 1

    def _compute_unobserved_term(self, products: Tensor) -> Tensor:
        return products.sum(0)

    def _compute_sensitivity(self, pairs: Pairs, model: Factors) -> Tensor:
        return 1 - pairs.compute_scores(model)

    def compute_squared_errors(self, model: Factors, pairs: Pairs, values: Tensor) -> tuple[Tensor, Tensor]:
        scores = pairs.compute_scores(model)
        zero_target_errors = torch.linalg.vecdot(model.users @ (model.items.T @ model.items), model.users)
        errors = zero_target_errors + pairs.sum_by_user(values * (scores - 1) ** 2 - scores**2)
        return errors, torch.full_like(errors, pairs.shape[1])

    def compute_loss_gradient(self, model: Factors, pairs: Pairs, values: Tensor) -> Factors:
        (users, items), scores = model, pairs.compute_scores(model)
        observed = pairs.backpropagate(2 * (values * (scores - 1) - scores), model)
        return Factors(observed.users + 2 * users @ (items.T @ items), observed.items + 2 * items @ (users.T @ users))

    def compute_residuals(self, model: Factors, pairs: Pairs, values: Tensor) -> Tensor:
        return pairs.compute_scores(model) - 1


def _allocate_matrix(shape: tuple[int, int], like: Tensor) -> Tensor:
    """Allocate on the device of `like`. On CPU, NumPy's huge pages are several times faster to fill and to read."""
    return torch.from_numpy(np.empty(shape)) if like.is_cpu else like.new_empty(shape)


@cache
def _get_triangle_indices(size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the upper triangle's row and column indices, and each symmetric matrix element's index into them."""
    rows, columns = torch.triu_indices(size, size, device=device)
    unpack_indices = torch.empty(size, size, dtype=torch.long, device=device)
    unpack_indices[rows, columns] = unpack_indices[columns, rows] = torch.arange(len(rows), device=device)
    return rows, columns, unpack_indices.flatten()
