"""Detects examples that two tables of predictions share, despite rounding, noise or new ids."""

import numpy as np
import pandas as pd

from sevjax.schemas.examples import Examples, ScoreProfile

_SIGNIFICANCE_LEVEL = 1e-6
# Fewer shared ids give the sign test no power, so their probabilities are compared directly.
_MIN_ROWS_FOR_SIGN_TEST = 30
_ROUNDING_TOLERANCE = 0.0051
# Rounding to this many decimals hides most of the error of a cast to half precision.
_COARSE_DECIMALS = 2


def find_duplicate_rows(test: Examples, validation: Examples) -> np.ndarray:
    """Returns row indices of `validation` that repeat `test`, or none if chance explains them."""
    if len(rows := _match_by_id(test, validation)):
        return rows
    tables = test.probabilities, validation.probabilities
    decimals = min(ScoreProfile.from_scores(table, are_logits=False).decimals for table in tables)
    if not len(rows := _match_by_value(*tables, decimals)) and decimals > _COARSE_DECIMALS:
        return _match_by_value(*tables, _COARSE_DECIMALS)
    return rows


def _match_by_id(test: Examples, validation: Examples) -> np.ndarray:
    """Tests whether a row is closer to the row with its id than to that row's two neighbors.

    Both tables may number their rows from 0, and may be sorted by label or score. So the controls
    are the neighboring rows with the same labels.
    """
    test_rows = pd.Index(test.ids).get_indexer(pd.Index(validation.ids))
    rows = np.flatnonzero(test_rows >= 0)
    if not len(rows):
        return rows
    rows = rows[np.argsort(_hash_rows(test.truth[test_rows[rows]]), kind="stable")]
    test_rows, p = test_rows[rows], validation.probabilities[rows]

    def compute_distances(shift: int) -> np.ndarray:
        differences = p - test.probabilities[np.roll(test_rows, shift)]
        return np.abs(differences, out=differences).max(axis=1)

    distances = compute_distances(0)
    has_same_truth = (test.truth[test_rows] == validation.truth[rows]).all(axis=1)
    if len(rows) < _MIN_ROWS_FOR_SIGN_TEST:
        is_copy = distances.max() <= _ROUNDING_TOLERANCE and has_same_truth.mean() >= 0.5
    else:
        controls = np.minimum(compute_distances(1), compute_distances(-1))
        is_copy = not distances.any() and has_same_truth.all()
        is_copy = is_copy or _is_significant(distances < controls, distances != controls)
    return np.sort(rows) if is_copy else rows[:0]


def _match_by_value(test: np.ndarray, validation: np.ndarray, decimals: int) -> np.ndarray:
    """Tests whether equal rows are split evenly between the tables more often than by chance."""
    hashes = np.concatenate([_hash_rows(table.round(decimals)) for table in (test, validation)])
    codes = pd.factorize(hashes)[0]
    totals, validation_codes = np.bincount(codes), codes[len(test) :]
    is_balanced = 2 * np.bincount(validation_codes, minlength=len(totals)) == totals
    # Under any two distributions, independent equal rows split evenly at most half of the time.
    is_copy = _is_significant(is_balanced, totals % 2 == 0)
    return np.flatnonzero(is_balanced[validation_codes] & is_copy)


def _hash_rows(values: np.ndarray) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(values), index=False).to_numpy()


def _is_significant(is_success: np.ndarray, is_trial: np.ndarray) -> bool:
    """Returns whether a one-sided binomial test rejects a success probability of 1/2."""
    from scipy.special import bdtrc

    return bool(bdtrc(is_success.sum() - 1, is_trial.sum(), 0.5) < _SIGNIFICANCE_LEVEL)
