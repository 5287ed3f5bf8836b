"""Recalibration of node marginals, with its flexibility selected by cross-validation."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sevjax.core.chunking import map_rows
from sevjax.core.hierarchy import Hierarchy
from sevjax.core.marginals import node_marginals, node_targets
from sevjax.schemas.report import NONE, PER_NODE, SHARED, TEMPERATURE, TEMPERATURE_BIAS

# Candidate prior precisions of each node's deviation from the shared curve, strongest first.
_NODE_PRECISIONS = (30.0, 3.0, 0.3)
_SHARED_PRECISION = 1.0
_INTERCEPT_PRECISION = 0.3
_LOG_POWER_PRECISION = 4.0
_LOG_POWER_BOUNDS = (-3, 3)
_FOLD_COUNT = 4
_STANDARD_ERRORS = 1.5
_MAX_ELEMENTS = 400_000
_EPSILON = 1e-7


def compute_node_marginals(
    probabilities: np.ndarray,
    hierarchy: Hierarchy,
    multi_label: bool,
    inclusive_parents: tuple[str, ...] = (),
) -> np.ndarray:
    """Returns `node_marginals`, float32 [N, V], computed in chunks for any number of rows."""
    options = {"multi_label": bool(multi_label), "inclusive_parents": inclusive_parents}
    return map_rows(node_marginals, [probabilities], hierarchy, **options)


@dataclasses.dataclass(frozen=True)
class Recalibration:
    """A calibration map for node marginals q.

    Attributes:
      method: "none"; "shared" or "per_node", which add w · (1, logit q / 3, 4q) to logit q, with
        one row of `weights` for all nodes or one for each; or, for single-label data,
        "temperature", which raises the class probabilities to the power `weights[0][0]`, or
        "temperature_bias", which also adds the intercepts `weights[0][1:]` to their logits.
    """

    method: str = NONE
    weights: tuple[tuple[float, ...], ...] = ()

    def apply(self, marginals: np.ndarray, hierarchy: Hierarchy) -> np.ndarray:
        """Returns the recalibrated `marginals`, as float32 [N, V]."""
        q = np.asarray(marginals, np.float32)
        if self.method == NONE:
            return q
        if self.method in (TEMPERATURE, TEMPERATURE_BIAS):
            log_p = _apply_temperature(q[:, : len(hierarchy.labels)], *self.weights[0])
            return compute_node_marginals(np.exp(log_p), hierarchy, multi_label=False)
        result = np.empty_like(q)
        for node, weights in enumerate(np.broadcast_to(self.weights, (q.shape[1], 3))):
            logits, features = _build_design(q[:, node])
            result[:, node] = _sigmoid(logits + features @ weights)
        return result

    def to_json(self) -> dict[str, Any]:
        return {"method": self.method, "weights": list(map(list, self.weights))}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Recalibration":
        return cls(content["method"], tuple(map(tuple, content["weights"])))


def fit_recalibration(
    marginals: np.ndarray,
    truth: np.ndarray,
    patients: np.ndarray,
    hierarchy: Hierarchy,
    multi_label: bool,
) -> Recalibration:
    """Fits a recalibration on validation `marginals` [N, V], `truth` [N, L] and patient codes [N].

    Candidates are cross-validated by patient, and the most regularized one whose log loss is
    within `_STANDARD_ERRORS` of the best is selected. A few hundred examples therefore leave a
    calibrated model unchanged, but still correct a badly miscalibrated one. For single-label data,
    the most regularized candidate is temperature scaling.
    """
    if not multi_label:
        probabilities = marginals[:, : truth.shape[1]]
        fits = _fit_temperature, _fit_temperature_bias
        return fits[_select_softmax_fit(fits, probabilities, truth, patients)](probabilities, truth)
    targets = map_rows(node_targets, [truth], hierarchy)
    sample, sample_patients = _sample_rows(patients, marginals.shape[1])
    (logits, features), y = _build_design(marginals[sample].T), targets[sample].T
    choice = _select_model(logits, features, y, sample_patients)
    if choice == 0:
        return Recalibration()
    weights = _fit_shared(logits, features, y)
    if choice > 1:
        prior = weights, _NODE_PRECISIONS[choice - 2]
        columns = zip(marginals.T[:, None], targets.T[:, None], strict=True)
        weights = np.concatenate([_fit_logistic(*_build_design(q), y, *prior) for q, y in columns])
    return Recalibration(PER_NODE if choice > 1 else SHARED, tuple(map(tuple, weights.tolist())))


def is_miscalibrated(
    marginals: np.ndarray,
    truth: np.ndarray,
    patients: np.ndarray,
    hierarchy: Hierarchy,
    multi_label: bool,
) -> bool:
    """Returns whether a recalibration clearly improves `marginals`. See `fit_recalibration`."""
    if multi_label:
        return fit_recalibration(marginals, truth, patients, hierarchy, True).method != NONE
    fits = lambda *_: Recalibration(TEMPERATURE, ((1.0,),)), _fit_temperature, _fit_temperature_bias
    return _select_softmax_fit(fits, marginals[:, : truth.shape[1]], truth, patients) > 0


def _sample_rows(patients: np.ndarray, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row indices to cross-validate on, and their shuffled patient codes from 0."""
    shuffled = np.random.default_rng(0).permutation(patients.max() + 1)[patients]
    sample = np.argsort(shuffled, kind="stable")[: max(_MAX_ELEMENTS // column_count, 500)]
    return sample, np.unique(shuffled[sample], return_inverse=True)[1]


def _select_softmax_fit(
    fits: Sequence[Callable[[np.ndarray, np.ndarray], Recalibration]],
    probabilities: np.ndarray,
    truth: np.ndarray,
    patients: np.ndarray,
) -> int:
    """Returns the index of the selected single-label candidate in `fits`."""
    sample, patients = _sample_rows(patients, truth.shape[1])
    if patients.max() + 1 < 2 * _FOLD_COUNT:
        return 0
    p, y, losses = probabilities[sample], truth[sample], np.empty((len(fits), len(sample)))
    for fold in range(_FOLD_COUNT):
        is_test = patients % _FOLD_COUNT == fold
        for loss, fit in zip(losses, fits, strict=True):
            log_p = _apply_temperature(p[is_test], *fit(p[~is_test], y[~is_test]).weights[0])
            loss[is_test] = -log_p.sum(axis=1, where=y[is_test] == 1)
    return _select_simplest(losses, patients)


def _select_model(
    logits: np.ndarray, features: np.ndarray, y: np.ndarray, patients: np.ndarray
) -> int:
    """Returns 0 for no recalibration, 1 for the shared curve, or 2 + a `_NODE_PRECISIONS` index."""
    if patients.max() + 1 < 2 * _FOLD_COUNT:
        return 0
    losses = np.empty((2 + len(_NODE_PRECISIONS), len(patients)))
    for fold in range(_FOLD_COUNT):
        is_test = patients % _FOLD_COUNT == fold
        train = logits[:, ~is_test], features[:, ~is_test], y[:, ~is_test]
        shared = _fit_shared(*train)
        per_node = [_fit_logistic(*train, shared, precision) for precision in _NODE_PRECISIONS]
        for loss, weights in zip(losses, [0 * shared, shared, *per_node], strict=True):
            test_logits = _shift_logits(logits[:, is_test], features[:, is_test], weights)
            loss[is_test] = _log_loss(test_logits, y[:, is_test]).sum(axis=0)
    return _select_simplest(losses, patients)


def _select_simplest(losses: np.ndarray, patients: np.ndarray) -> int:
    """Returns the first row of `losses` [K, N] that is within `_STANDARD_ERRORS` of the best."""
    by_patient = np.stack([np.bincount(patients, loss) for loss in losses])
    excess = by_patient - by_patient[by_patient.sum(axis=1).argmin()]
    standard_error = excess.std(axis=1, ddof=1) / np.sqrt(excess.shape[1])
    return int(np.argmax(excess.mean(axis=1) <= _STANDARD_ERRORS * standard_error))


def _build_design(marginals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    q = np.clip(marginals.astype(np.float64), _EPSILON, 1 - _EPSILON)
    logits = np.log(q / (1 - q))
    return logits, np.stack([np.ones_like(q), logits / 3, 4 * q], axis=-1)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.clip(logits, -60, 60)))


def _shift_logits(logits: np.ndarray, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return logits + (features @ weights[..., None])[..., 0]


def _log_loss(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))) - y * logits) * (y >= 0)


def _fit_shared(logits: np.ndarray, features: np.ndarray, y: np.ndarray) -> np.ndarray:
    pooled = logits.reshape(1, -1), features.reshape(1, -1, 3), y.reshape(1, -1)
    return _fit_logistic(*pooled, np.zeros((1, 3)), _SHARED_PRECISION)


def _fit_logistic(
    logits: np.ndarray, features: np.ndarray, y: np.ndarray, center: np.ndarray, precision: float
) -> np.ndarray:
    """Returns the weights [V, 3] of V ridge logistic regressions, by damped Newton iteration."""

    def compute_loss(weights: np.ndarray) -> np.ndarray:
        penalty = precision / 2 * np.sum((weights - center) ** 2, axis=-1)
        return _log_loss(_shift_logits(logits, features, weights), y).sum(axis=-1) + penalty

    weights = np.repeat(center, len(logits), axis=0)
    loss, transposed = compute_loss(weights), features.swapaxes(1, 2)
    for _ in range(50):
        p = _sigmoid(_shift_logits(logits, features, weights))
        residual, variance = (p - y) * (y >= 0), p * (1 - p) * (y >= 0)
        gradient = (transposed @ residual[..., None])[..., 0] + precision * (weights - center)
        hessian = transposed * variance[:, None] @ features + precision * np.eye(3)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        if np.sum(gradient * step, axis=-1).max() < 1e-3:
            break
        while (is_worse := (new_loss := compute_loss(weights - step)) > loss + 1e-6).any():
            step[is_worse] /= 2
        weights, loss = weights - step, new_loss
    return weights


def _apply_temperature(probabilities: np.ndarray, power: float, *intercepts: float) -> np.ndarray:
    scaled = np.float32(power) * np.log(np.maximum(probabilities, _EPSILON))
    scaled += np.array(intercepts or 0, np.float32)
    scaled -= scaled.max(axis=1, keepdims=True)
    return scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))


def _fit_temperature(probabilities: np.ndarray, truth: np.ndarray) -> Recalibration:
    from scipy.optimize import minimize_scalar

    def compute_loss(log_power: float) -> float:
        # The prior keeps the power finite when every validation example is classified correctly.
        log_p = _apply_temperature(probabilities, np.exp(log_power))
        penalty = _LOG_POWER_PRECISION / 2 * log_power**2
        return penalty - float(log_p[truth == 1].sum(dtype=np.float64))

    options = {"xatol": 1e-3}
    best = minimize_scalar(
        compute_loss, bounds=_LOG_POWER_BOUNDS, method="bounded", options=options
    )
    return Recalibration(TEMPERATURE, ((float(np.exp(best.x)),),))


def _fit_temperature_bias(probabilities: np.ndarray, truth: np.ndarray) -> Recalibration:
    """Fits bias-corrected temperature scaling (Alexandari et al., 2020)."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    rows, classes = np.nonzero(truth == 1)
    true_indices = np.arange(len(rows)), classes
    logits = np.log(np.maximum(probabilities[rows], _EPSILON), dtype=np.float64)
    precisions = np.r_[_LOG_POWER_PRECISION, np.full(truth.shape[1], _INTERCEPT_PRECISION)]
    # Preconditions L-BFGS: each parameter's curvature is about the number of its examples.
    scales = 1 / np.sqrt(precisions + np.r_[len(rows), np.sum(truth == 1, axis=0)])

    def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = point * scales
        scaled = np.exp(parameters[0]) * logits
        log_p = log_softmax(scaled + parameters[1:], axis=1)
        residuals = np.exp(log_p)
        residuals[true_indices] -= 1
        loss = precisions @ parameters**2 / 2 - log_p[true_indices].sum()
        gradient = np.r_[np.sum(residuals * scaled), residuals.sum(axis=0)]
        return loss, (gradient + precisions * parameters) * scales

    bounds = [np.divide(_LOG_POWER_BOUNDS, scales[0]), *[(None, None)] * truth.shape[1]]
    start, options = np.zeros(len(bounds)), {"gtol": 1e-2}
    result = minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds, options=options)
    best = result.x * scales
    return Recalibration(TEMPERATURE_BIAS, ((float(np.exp(best[0])), *best[1:].tolist()),))


def compute_curve_residuals(raw: np.ndarray, supplied: np.ndarray) -> np.ndarray:
    """Returns the residuals [N] of one node's `supplied` marginals as a recalibration of `raw`."""
    if np.allclose(raw, supplied, rtol=0, atol=1e-5):
        return np.abs(raw - supplied)
    sample = slice(None, None, len(raw) // 5000 + 1)
    (logits, features), y = _build_design(raw[sample]), supplied[sample]
    # Least squares on the logits, weighted to approximate least squares on the probabilities.
    slopes = (y * (1 - y))[:, None]
    shifts = (_build_design(y)[0] - logits)[:, None]
    weights = np.linalg.lstsq(features * slopes, shifts * slopes)[0][:, 0]
    logits, features = _build_design(raw)
    return np.abs(_sigmoid(logits + features @ weights) - supplied)


def compute_temperature_residuals(raw: np.ndarray, supplied: np.ndarray) -> np.ndarray:
    """Returns the residuals [N, L] of `supplied` as a temperature scaling of `raw`."""
    log_p, log_q = (np.log(p[:5000].clip(min=_EPSILON)) for p in (raw, supplied))
    log_p, log_q = (logits - logits.max(axis=1, keepdims=True) for logits in (log_p, log_q))
    is_usable = (log_p < -0.01) & (log_q > -10)
    power = np.median(log_q[is_usable] / log_p[is_usable]) if is_usable.any() else 1.0
    return np.abs(np.exp(_apply_temperature(raw, float(power))) - supplied)


def compute_temperature_bias_residuals(raw: np.ndarray, supplied: np.ndarray) -> np.ndarray:
    """Returns the residuals [N, L] of `supplied` as `raw` with a temperature and intercepts."""
    sample = slice(None, None, len(raw) // 5000 + 1)
    q = supplied[sample].astype(np.float64).clip(min=1e-30)
    q /= q.sum(axis=1, keepdims=True)
    # Least squares on the logits, weighted by q. Centering eliminates each row's normalizer.
    x, y = np.log(raw[sample].clip(min=_EPSILON), dtype=np.float64), np.log(q)
    x, y = (logits - np.sum(q * logits, axis=1, keepdims=True) for logits in (x, y))
    gram = np.pad(np.diag(q.sum(axis=0)) - q.T @ q, (1, 0))
    gram[0] = gram[:, 0] = np.r_[np.sum(q * x * x), np.sum(q * x, axis=0)]
    moments = np.r_[np.sum(q * x * y), np.sum(q * y, axis=0)]
    weights = np.linalg.solve(gram + 1e-10 * np.eye(len(gram)), moments)
    return np.abs(np.exp(_apply_temperature(raw, *weights)) - supplied)
