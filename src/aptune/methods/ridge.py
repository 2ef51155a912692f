"""Ridge regression on one-hot labels, and the linear discriminant that follows from it."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aptune.methods.closed_form import compute_class_means

_BLOCK_SIZE = 1024


class RidgeProblem:
    """The products of features (N, D) that do not depend on the scale of each group of columns.

    Rows are weighted so that all classes count equally. With N < D the Gram matrix is the dual one
    (N, N), otherwise (D, D), so beyond D shots the cost is linear in N.
    """

    def __init__(self, features: Tensor, labels: Tensor, group_widths: Sequence[int]) -> None:
        counts = labels.bincount().to(features)
        self.features, self.labels, self.group_widths = features, labels, list(group_widths)
        self.row_scales = scales = (counts.mean() / counts[labels]).sqrt()[:, None]
        self.class_sums = counts.mean() * compute_class_means(features, labels).T
        self.is_dual = len(features) < features.shape[1]
        if self.is_dual:
            groups = features.split(self.group_widths, 1)
            self._grams = [_compute_gram(group.T).mul_(scales).mul_(scales.T) for group in groups]
        else:
            self._grams = [_compute_gram(features, scales.square())]

    def scale_gram(self, column_scales: Tensor) -> Tensor:
        """Return the Gram matrix of the features times `column_scales` (D,), equal in a group."""
        if not self.is_dual:
            return (self._grams[0] * column_scales).mul_(column_scales[:, None])
        total = torch.zeros_like(self._grams[0])
        for gram, scales in zip(self._grams, column_scales.split(self.group_widths)):
            total.addcmul_(gram, scales[0].square())
        return total

    def encode_targets(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return F.one_hot(self.labels[rows], self.class_sums.shape[1]) * self.row_scales[rows]


class Ridge:
    """Two linear classifiers on any subset of the rows, from one Cholesky factorization.

    For centered, scaled features X (N, D), one-hot labels Y and the `penalty` r:

        regression    W = (X^T X + r I)^-1 X^T Y
        discriminant  w_c = r (S + r I)^-1 m_c, with bias -w_c . m_c / 2

    S is the within-class scatter and m_c a class mean. By Woodbury's identity, excluding n rows
    takes an n x n solve, and the discriminant follows from W through a C x C solve.
    """

    def __init__(self, problem: RidgeProblem, column_scales: Tensor, penalty: float) -> None:
        self.problem, self.column_scales, self.penalty = problem, column_scales, penalty
        gram = problem.scale_gram(column_scales)
        gram.diagonal().add_(penalty)
        factor = torch.linalg.cholesky(gram)
        self._solve_lower = partial(torch.linalg.solve_triangular, factor, upper=False)
        self._solve_upper = partial(torch.linalg.solve_triangular, factor.T, upper=True)
        self.class_sums = problem.class_sums * column_scales[:, None]
        targets = problem.encode_targets() if problem.is_dual else self.class_sums
        #: The solution on all rows: W, or in the dual the A (N, C) of W = X^T A.
        self.solution = self._solve_upper(self._solve_lower(targets))

    def solve_without(self, excluded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return W (D, C), and the discriminant's weight (D, C) and bias (C,), for a mask (N,)."""
        problem, rows = self.problem, excluded.nonzero()[:, 0]
        x = problem.features[rows] * problem.row_scales[rows] * self.column_scales
        y = problem.encode_targets(rows)
        weight = self.solution + self._compute_downdate(rows, x, y) if len(rows) else self.solution
        if problem.is_dual:
            weight = problem.features.T @ (problem.row_scales * weight)
            weight.mul_(self.column_scales[:, None])
        sums, labels = torch.addmm(self.class_sums, x.T, y, alpha=-1), problem.labels[~excluded]
        row_weights = problem.row_scales[~excluded].double().square()
        counts = compute_class_means(row_weights, labels)[:, 0] * labels.bincount()
        mixing = self.penalty * torch.linalg.inv(counts.diag() - (sums.T @ weight).double())
        bias = (self.penalty / counts - mixing.diagonal()) / 2
        return weight, weight @ mixing.to(weight), bias.to(weight)

    def _compute_downdate(self, rows: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return the change in `solution` from excluding `rows`, with features x and targets y."""
        if self.problem.is_dual:
            z = self._solve_lower(F.one_hot(rows, len(self.solution)).T.to(x))
            matrix, residual = z.T @ z, -self.solution[rows]
        else:
            z = self._solve_lower(x.T)
            matrix, residual = torch.eye(len(rows)).to(z) - z.T @ z, x @ self.solution - y
        return self._solve_upper(z @ torch.linalg.solve(matrix, residual))


def _compute_gram(x: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return x^T diag(weights) x. It is symmetric, so half of the blocks are copies."""
    gram = x.new_empty(x.shape[1], x.shape[1])
    for start in range(0, len(gram), _BLOCK_SIZE):
        stop = start + _BLOCK_SIZE
        gram[start:stop, :stop] = (x[:, start:stop] * weights).T @ x[:, :stop]
        gram[:start, start:stop] = gram[start:stop, :start].T.clone()
    return gram
