"""The terms of APTPlus's logit, and their weights, which are fitted to leave-one-out shots."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from scipy.optimize import minimize

from aptune.methods.closed_form import compute_class_means
from aptune.methods.ridge import Ridge

TERMS = ("regression", "discriminant", "zero_shot", "name_bias", "answers", "probability")
#: The terms' weights by shots per class. They minimize the cross-entropy on the train and val
#: splits of four datasets together.
PRIOR_WEIGHTS = {
    1: (11.7, 2.5, 1.2, -0.7, 0.8, 1.5),
    2: (7.0, 10.0, 1.1, -0.7, 1.0, 0.9),
    4: (6.0, 26.0, 0.9, -0.7, 0.9, 0.5),
    8: (8.0, 35.0, 0.6, -0.5, 0.9, 0.5),
    16: (9.0, 45.0, 0.5, -0.4, 0.8, 0.5),
}
#: The prior's standard deviations: of a factor common to all terms, and of each term's own.
COMMON_STD, TERM_STD = 0.4, 0.6


class TermInputs(NamedTuple):
    features: Tensor  # (N, D), standardized
    logits: Tensor  # (N, C), zero-shot, centered in each row
    sqrt_p: Tensor  # (N, C), the square root of their softmax


class Terms:
    """The unweighted `TERMS`, fitted on the shots that are not `excluded` (N,).

    Two are the classifiers of `Ridge`. The others use the zero-shot logits z and p = softmax(z):

        zero_shot    z / std(z)
        name_bias    the mean of zero_shot_c over the shots of class c
        answers      I sqrt(p) . (the mean of sqrt(p) over the shots of class c)
        probability  p

    I is the mutual information between a shot and its zero-shot prediction, in nats.
    """

    def __init__(self, ridge: Ridge, shots: TermInputs, excluded: Tensor) -> None:
        logits, sqrt_p = shots.logits[~excluded], shots.sqrt_p[~excluded]
        labels, p = ridge.problem.labels[~excluded], sqrt_p.square()
        self.gain = 1 / logits.var(0, unbiased=False).mean().sqrt().clamp_min(0.5)
        information = torch.special.entr(p.mean(0)).sum() - torch.special.entr(p).sum(1).mean()
        true_logits = logits.gather(1, labels[:, None])
        self.name_bias = self.gain * compute_class_means(true_logits, labels)[:, 0]
        self.regression, self.discriminant, self.bias = ridge.solve_without(excluded)
        self.answers = information * compute_class_means(sqrt_p, labels)

    def compute_values(self, x: Tensor, logits: Tensor, sqrt_p: Tensor) -> Tensor:
        """Return the T terms (N, C, T) for the `TermInputs` of N images."""
        values = [x @ self.regression, x @ self.discriminant + self.bias]
        values += [self.gain * logits, self.name_bias.expand_as(logits)]
        return torch.stack([*values, sqrt_p @ self.answers.T, sqrt_p.square()], 2)

    def merge_parameters(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Return the terms' weighted sum as APTPlus's `weight`, `bias`, `answers` and `gains`."""
        regression, discriminant, zero_shot, name_bias, answers, probability = weights
        weight = (regression * self.regression + discriminant * self.discriminant).T
        bias = discriminant * self.bias + name_bias * self.name_bias
        gains = torch.stack([zero_shot * self.gain, probability])
        return weight, bias, answers * self.answers, gains


def interpolate_weights(labels: Tensor, disabled: Container[str]) -> Tensor:
    """Return the prior weights (T,) for the mean number of shots per class; 0 if `disabled`."""
    log_shots, knots = np.log(len(labels) / (int(labels.max()) + 1)), np.log(list(PRIOR_WEIGHTS))
    columns = zip(TERMS, zip(*PRIOR_WEIGHTS.values()))
    weights = [0.0 if term in disabled else np.interp(log_shots, knots, y) for term, y in columns]
    return torch.tensor(weights).to(labels.device, torch.float32)


def fit_factors(terms: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """Return the MAP factors (T,) of logits = `terms` (N, C, T) @ factors, and their loss.

    The loss is the negative log posterior. Its Gaussian prior keeps factors near 1 for small N.
    """
    terms, term_count = terms.double(), terms.shape[2]
    precision = np.linalg.inv(COMMON_STD**2 + TERM_STD**2 * np.eye(term_count))
    true_sum = terms[torch.arange(len(labels)), labels].sum(0)

    def compute_loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        factors, prior_gradient = torch.from_numpy(x).to(terms), precision @ (x - 1)
        logits = terms @ factors
        loss = float(logits.logsumexp(1).sum() - true_sum @ factors)
        gradient = logits.softmax(1).flatten() @ terms.flatten(0, 1) - true_sum
        return loss + (x - 1) @ prior_gradient / 2, gradient.cpu().numpy() + prior_gradient

    start, options = np.ones(term_count), {"gtol": 1e-3}
    result = minimize(compute_loss_and_gradient, start, jac=True, method="BFGS", options=options)
    return torch.from_numpy(result.x).to(terms.device, torch.float32), float(result.fun)
