"""The last-layer Laplace approximation (MacKay, 1992).

Finds the MAP head and the prior that maximizes the marginal likelihood (evidence), and computes the
Gaussian distribution of the logits. `sevjax.bayes.curvature` defines the shape symbols.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import scipy

from sevjax.bayes import curvature
from sevjax.bayes.curvature import Covariance, ExactCurvature, KroneckerCurvature, RegressionData
from sevjax.errors import InputError

# The search for the prior covers this range of standard deviations of a typical example's logit.
_LOGIT_STD_RANGE = np.array([0.01, 1000.0])
_LOG_SIGMA_STEP = 0.3
# Limits for "auto" to choose the exact Hessian: (elements in all blocks, multiplications).
_SIGMOID_LIMITS, _SOFTMAX_LIMITS = (2**26, 5e12), (1100**2, 1e10)
_MAX_HESSIAN_SIZE = 2**28
# The search recomputes the Hessian, so it uses the exact one only below this cost.
_SEARCH_LIMITS = (2**21, 5e9)
_LOGIT_TOLERANCE = 0.02
_MAX_ROUNDS, _ITERATIONS_PER_ROUND = 30, 20

# This many examples locate the threshold for a 5% rate to within about 0.5 percentage points.
LEAVE_OUT_EXAMPLE_COUNT = 2000
# A patient with more examples is left out in parts, since the cost is cubic in their number.
_MAX_GROUP_SIZE, _MAX_SYSTEM_SIZE = 64, 512


class HeadFit(NamedTuple):
    """A Gaussian posterior over a linear head.

    Attributes:
      kernel: float32 [C, K] mean weights.
      bias: float32 [K] mean biases.
      covariance: The covariance of the head over `RegressionData.get_inputs`.
      prior_sigma: The prior standard deviation of each weight.
      structure: The form of the Hessian, "exact" or "kronecker".
      logits: The [N, K] logits at which the Hessian was evaluated.
    """

    kernel: np.ndarray
    bias: np.ndarray
    covariance: Covariance
    prior_sigma: float
    structure: str
    logits: np.ndarray


def fit_covariance(
    data: RegressionData,
    kernel: np.ndarray,
    bias: np.ndarray,
    prior_sigma: float | None = None,
    structure: str = "auto",
    logits: np.ndarray | None = None,
) -> HeadFit:
    """Fits a Gaussian with mean `kernel` and `bias`. `logits` overrides the logits they imply.

    If `prior_sigma` is None, it is chosen to maximize the evidence.
    """
    structure = _choose_structure(data, structure)
    logits = np.asarray(data.features @ kernel + bias, np.float32) if logits is None else logits
    curvature_class = ExactCurvature if structure == "exact" else KroneckerCurvature
    hessian = curvature_class.from_logits(data, logits)
    if prior_sigma is None:
        spectrum = hessian.spectrum
        norm = np.square(kernel @ hessian.directions, dtype=np.float64).sum()
        prior_sigma = _minimize_over_sigma(
            lambda sigma: norm / (2 * sigma**2) + spectrum.compute_occam_penalty(sigma), data
        )
    return HeadFit(
        kernel=kernel,
        bias=bias,
        covariance=hessian.to_covariance(prior_sigma),
        prior_sigma=prior_sigma,
        structure=structure,
        logits=logits,
    )


def fit_head(
    data: RegressionData, prior_sigma: float | None = None, structure: str = "auto"
) -> HeadFit:
    """Fits a Gaussian whose mean is the maximum a posteriori (MAP) head."""
    structure, search = _choose_structure(data, structure), _ModeSearch(data)
    if prior_sigma is None:
        is_small = np.all(np.less_equal(_estimate_exact_cost(data), _SEARCH_LIMITS))
        objective = functools.partial(search.compute_log_evidence, exact=bool(is_small))
        start, bounds = search.estimate_initial_sigma(), _compute_log_sigma_bounds(data)
        prior_sigma = _hill_climb(objective, start, bounds)
    search.find_mode(prior_sigma)
    head, logits = search.head.astype(np.float32), search.logits
    del search  # It holds a copy of the features.
    return fit_covariance(data, *_uncenter_head(head, data), prior_sigma, structure, logits)


def recover_head(data: RegressionData, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns the least-squares kernel and bias for `logits`, and whether they reproduce them.

    The residual is measured on held-out examples.
    """
    order = np.random.default_rng(0).permutation(len(logits))[: 10 * max(data.width, 100)]
    test_rows, train_rows = np.split(order, [len(order) // 10])
    inputs = data.get_inputs(train_rows).astype(np.float64)
    moments = inputs.T @ inputs
    # This ridge only regularizes directions in which the features have no variance.
    moments += np.diag(1e-9 * moments.diagonal() + 1e-30)
    cross_moments: np.ndarray = inputs.T @ logits[train_rows]
    head = np.linalg.solve(moments, cross_moments).astype(np.float32)
    errors = np.abs(data.get_inputs(test_rows) @ head - logits[test_rows])
    return *_uncenter_head(head, data), bool(errors.size and errors.max() < _LOGIT_TOLERANCE)


def _uncenter_head(head: np.ndarray, data: RegressionData) -> tuple[np.ndarray, np.ndarray]:
    return head[:-1], head[-1] - data.feature_mean @ head[:-1]


def _estimate_exact_cost(data: RegressionData) -> tuple[int, int]:
    """Returns the exact Hessian's element count, and the multiplications needed to compute it."""
    example_count, output_count = data.trials.shape
    size = ((output_count - 1) ** 2 if data.softmax else output_count) * data.width**2
    return size, example_count * size


def _choose_structure(data: RegressionData, structure: str) -> str:
    """Resolves the `structure` "auto", and raises InputError if an exact Hessian is too large."""
    cost = _estimate_exact_cost(data)
    if structure == "exact" and cost[0] > _MAX_HESSIAN_SIZE:
        raise InputError(
            f"The exact Hessian has {cost[0]:,} elements, and the limit is {_MAX_HESSIAN_SIZE:,}. "
            "Pass structure='kronecker'."
        )
    if structure != "auto":
        return structure
    limits = _SOFTMAX_LIMITS if data.softmax else _SIGMOID_LIMITS
    return "exact" if np.all(np.less_equal(cost, limits)) else "kronecker"


class _ModeSearch:
    """Warm-started L-BFGS for the MAP head, preconditioned by a Kronecker-factored Hessian.

    A step costs one pass over the features, whereas a Newton step would cost about D passes.
    """

    def __init__(self, data: RegressionData) -> None:
        self.data, self.inputs = data, data.get_inputs(slice(None))
        rates = (data.successes.sum(axis=0) + 0.5) / (data.trials.sum(axis=0) + 1)
        log_rates = np.log(rates)
        self.head = np.zeros((data.width, len(rates)))
        self.head[-1] = log_rates - (log_rates.mean() if data.softmax else np.log1p(-rates))
        self.logits = np.tile(self.head[-1].astype(np.float32), (len(self.inputs), 1))
        self.hessian = KroneckerCurvature.from_logits(data, self.logits)

    def estimate_initial_sigma(self) -> float:
        """Returns the best prior σ under a quadratic approximation of the initial likelihood."""
        hessian, spectrum = self.hessian, self.hessian.spectrum
        gradient = hessian.axes.T @ self._compute_loss(self.head)[1] @ hessian.directions
        squares = np.square(gradient[:-1]).ravel()

        def compute_cost(sigma: float) -> float:
            gain = np.sum(squares / (spectrum.eigenvalues + sigma**-2)) / 2
            return spectrum.compute_occam_penalty(sigma) - gain

        return _minimize_over_sigma(compute_cost, self.data)

    def compute_log_evidence(self, prior_sigma: float, exact: bool) -> float:
        """Returns the log marginal likelihood, up to a constant."""
        objective = self.find_mode(prior_sigma)
        hessian = ExactCurvature.from_logits(self.data, self.logits) if exact else self.hessian
        return -objective - hessian.spectrum.compute_occam_penalty(prior_sigma)

    def find_mode(self, prior_sigma: float) -> float:
        """Moves `head` to the mode, and returns the negative log-posterior there."""
        precisions = curvature.get_prior_precisions(prior_sigma, self.data.width)[:, None]
        # The unit is posterior standard deviations. Larger sums have more rounding error.
        tolerance = 1e-4 * max(math.sqrt(self.head.size), 3)
        options = {"gtol": tolerance, "ftol": 0, "maxiter": _ITERATIONS_PER_ROUND, "maxls": 10}
        for _ in range(_MAX_ROUNDS):
            whitening = self.hessian.to_covariance(prior_sigma)
            start, args = np.zeros(whitening.sigmas.size), (whitening, precisions)
            result = scipy.optimize.minimize(
                self._compute_objective, start, args, "L-BFGS-B", jac=True, options=options
            )
            self.head += whitening.transform_noise(result.x.reshape(whitening.noise_shape))
            self.logits = self.inputs @ self.head.astype(np.float32)
            self.hessian = KroneckerCurvature.from_logits(self.data, self.logits, whitening.axes)
            if result.nit < _ITERATIONS_PER_ROUND and (result.nit < 2 or result.success):
                break
        return result.fun

    def _compute_objective(
        self, position: np.ndarray, whitening: curvature.KroneckerCovariance, precisions: np.ndarray
    ) -> tuple[float, np.ndarray]:
        position = position.astype(np.float32).reshape(whitening.noise_shape)
        head = self.head + whitening.transform_noise(position)
        loss, gradient = self._compute_loss(head)
        gradient = np.asarray(gradient + precisions * head, np.float32)
        scaled = whitening.sigmas * (whitening.axes.T @ gradient @ whitening.directions)
        return loss + np.sum(precisions * np.square(head)) / 2, scaled.astype(np.float64).ravel()

    def _compute_loss(self, head: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient, head = 0.0, np.zeros(head.shape), head.astype(np.float32)
        for rows in curvature.iterate_row_chunks(*self.inputs.shape):
            logits = self.inputs[rows] @ head
            loss, logit_gradient = self.data.compute_loss_and_gradient(logits, rows)
            total += loss
            gradient += (logit_gradient.T @ self.inputs[rows]).T
        return total, gradient


def _compute_log_sigma_bounds(data: RegressionData) -> np.ndarray:
    sample = data.get_inputs(slice(None, None, len(data.features) // 1000 + 1))[:, :-1]
    norm = math.sqrt(np.square(sample, dtype=np.float64).sum(axis=1).mean()) or 1.0
    return np.log(_LOGIT_STD_RANGE / norm)


def _minimize_over_sigma(cost: Callable[[float], float], data: RegressionData) -> float:
    """Returns the σ that minimizes `cost`, which must be cheap to evaluate."""
    bounds = _compute_log_sigma_bounds(data)
    result = scipy.optimize.minimize_scalar(lambda log_std: cost(math.exp(log_std)), bounds=bounds)
    return math.exp(result.x)


def _hill_climb(objective: Callable[[float], float], start: float, bounds: np.ndarray) -> float:
    """Maximizes an expensive `objective` of σ by hill climbing, then parabolic interpolation."""

    def to_log_sigma(steps: float) -> float:
        return math.log(start) + steps * _LOG_SIGMA_STEP

    evaluate = functools.cache(lambda steps: objective(math.exp(to_log_sigma(steps))))
    peak, direction = 0, 1 if evaluate(0) < evaluate(1) else -1
    while evaluate(peak + direction) > evaluate(peak):
        peak += direction
        if not bounds[0] < to_log_sigma(peak) < bounds[1]:
            return math.exp(to_log_sigma(peak))
    below, above = evaluate(peak) - evaluate(peak - 1), evaluate(peak) - evaluate(peak + 1)
    return math.exp(to_log_sigma(peak + (below - above) / (2 * (below + above) or 1)))


class GaussianLogits(NamedTuple):
    """`means` [M, K], and the covariance `blocks` [M, B, G, G] along `directions` [K, R]."""

    means: np.ndarray
    blocks: np.ndarray
    directions: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Self:
        return self._replace(means=self.means[rows], blocks=self.blocks[rows])

    def compute_covariances(self) -> np.ndarray:
        """Returns the full [M, K, K] covariance matrices."""
        directions = self.directions.reshape(len(self.directions), *self.blocks.shape[1:3])
        return np.einsum("kbg,mbgh,lbh->mkl", directions, self.blocks, directions, optimize=True)


def matrix_sqrt(blocks: np.ndarray) -> np.ndarray:
    """Returns the symmetric square root of each covariance matrix in the last two axes."""
    if blocks.shape[-1] == 1:
        return np.sqrt(blocks.clip(0))
    values, vectors = np.linalg.eigh(blocks)
    return vectors * np.sqrt(values.clip(0))[..., None, :] @ vectors.swapaxes(-1, -2)


def compute_gaussian_logits(
    features: np.ndarray, means: np.ndarray, feature_mean: np.ndarray, covariance: Covariance
) -> GaussianLogits:
    """Returns the distribution of the logits of [M, C] `features`, whose [M, K] mean is `means`."""
    directions = covariance.directions
    width = len(feature_mean) * directions.shape[1] // 8 + 1
    chunks = (features[rows, None] for rows in curvature.iterate_row_chunks(len(features), width))
    inputs = (curvature.build_inputs(chunk, feature_mean) for chunk in chunks)
    blocks = list(map(covariance.compute_logit_covariance, inputs))
    return GaussianLogits(means=means, blocks=np.concatenate(blocks), directions=directions)


def sample_moment_matched_noise(count: int, dimensions: int) -> np.ndarray:
    """Returns [count, dimensions] stratified, antithetic normal samples with identity covariance.

    With fewer than two samples per dimension, the covariance is the identity only on average.
    """
    rng = np.random.default_rng(0)
    quantiles = scipy.special.ndtri(0.5 + (np.arange(count // 2) + 0.5) / count)
    magnitudes = np.tile(quantiles, (dimensions, 1))
    half = (rng.permuted(magnitudes, axis=1) * rng.choice([-1, 1], magnitudes.shape)).T
    left, _, right = np.linalg.svd(half, full_matrices=False)
    half = left @ right * np.sqrt(max(half.shape))
    return np.concatenate([half, -half], dtype=np.float32)


def compute_leave_out_logits(
    data: RegressionData, fit: HeadFit, patients: np.ndarray
) -> GaussianLogits:
    """Approximates the leave-one-patient-out logits of a random subset of the examples.

    A patient's logits have covariance S, loss gradient g and curvature Λ. One Newton step removes
    their likelihood: S' = (I − S Λ)⁻¹ S, and the means move by S' g (Rad and Maleki, 2020).
    """
    directions, size = fit.covariance.directions, fit.covariance.block_size
    all_means, all_blocks = [], []
    max_size = min(_MAX_GROUP_SIZE, _MAX_SYSTEM_SIZE // size + 1)
    for groups in _sample_patient_groups(patients, data.width * directions.shape[1], max_size):
        (count, group_size), rows = groups.shape, groups.ravel()
        logits = fit.logits[rows]
        group_curvature = curvature.LogitCurvature(
            probabilities=data.compute_probabilities(logits),
            trials=data.trials[rows],
            softmax=data.softmax,
            directions=directions,
        )
        if size == 1:
            hessians = group_curvature.compute_diagonal()
        else:
            hessians = np.stack([group_curvature.compute_row(row) for row in range(size)], axis=1)
        covariance = fit.covariance.compute_logit_covariance(data.get_inputs(groups))
        covariance = covariance.astype(np.float64)
        hessians = hessians.reshape(count, group_size, -1, size, size)
        joint_hessian = np.einsum("nibgh,ij->nbigjh", hessians, np.eye(group_size))
        downdated = _downdate_covariance(covariance, joint_hessian.reshape(covariance.shape))
        downdated = downdated.reshape(count, -1, group_size, size, group_size, size)
        gradient = data.compute_loss_and_gradient(logits, rows)[1] @ directions
        gradient = gradient.reshape(count, group_size, -1, size)
        shifts = np.einsum("nbigjh,njbh->nibg", downdated, gradient)
        all_means.append(logits + shifts.reshape(len(rows), -1) @ directions.T)
        all_blocks.append(np.einsum("nbigih->nibgh", downdated).reshape(len(rows), -1, size, size))
    means, blocks = (np.concatenate(parts, dtype=np.float32) for parts in (all_means, all_blocks))
    return GaussianLogits(means=means, blocks=blocks, directions=directions)


def _downdate_covariance(covariance: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Returns (I − S Λ)⁻¹ S, clipping the leverage S Λ below 1, which a factored S can exceed."""
    roots = matrix_sqrt(covariance)
    leverages, vectors = np.linalg.eigh(roots @ hessian @ roots)
    half = roots @ vectors / np.sqrt(1 - leverages.clip(max=0.99))[..., None, :]
    return half @ half.swapaxes(-1, -2)


def _sample_patient_groups(
    patients: np.ndarray, width: int, max_size: int = _MAX_GROUP_SIZE
) -> Iterator[np.ndarray]:
    """Yields the [n, m] row indices of n randomly chosen patients with m examples each."""
    codes = np.unique(patients, return_inverse=True)[1]
    shuffled = np.random.default_rng(0).permutation(codes.max() + 1)[codes]
    order = np.argsort(shuffled, kind="stable")
    ordered = shuffled[order]
    last_patient = ordered[:LEAVE_OUT_EXAMPLE_COUNT][-1]
    ordered = ordered[ordered <= last_patient][: 2 * LEAVE_OUT_EXAMPLE_COUNT]
    ranks = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    starts = np.flatnonzero(ranks % max_size == 0)
    sizes = np.diff(starts, append=len(ordered))
    for size in np.unique(sizes):
        groups = order[starts[sizes == size, None] + np.arange(size)]
        chunks = curvature.iterate_row_chunks(len(groups), int(size) * width // 8 + 1)
        yield from (groups[chunk] for chunk in chunks)
