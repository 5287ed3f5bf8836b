"""Subgroup analysis: grouping by metadata, per-group metrics, disparities and cohort tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sevjax.core.metrics import compute_curve_areas, macro_mean, safe_divide, sum_examples
from sevjax.files.names import (
    AGE_PATTERN,
    METADATA_NAMES,
    normalize_metadata_value,
    parse_age,
    parse_sex,
)
from sevjax.metrics import bootstrap, intervals
from sevjax.metrics.bootstrap import MetricFn, Statistics, WeightedAreas, map_statistics, to_number
from sevjax.metrics.intervals import (
    Proportion,
    build_estimator,
    build_rate_estimator,
    count_patients,
)
from sevjax.metrics.outcomes import Evaluation, get_finding_label_mask
from sevjax.schemas import report as schema
from sevjax.schemas.report import MIN_PATIENTS, Cohort, Disparities, Disparity, Group, Number

NOT_RECORDED, OTHER = "not recorded", "all others"
AGE_BANDS = {"under 20": 20, "20 to 39": 40, "40 to 59": 60, "60 to 79": 80, "80 or more": 121}
MAX_GROUPS = 30
_MISSING_VALUES = ("", "NAN", "NA", "N/A", "NONE", "UNKNOWN")
_SEXES = {"F": "female", "M": "male"}


def group_rows(values: pd.Series, notes: list[str] | None = None) -> dict[str, np.ndarray]:
    """Returns each group's index labels in `values`, in display order.

    Above `MAX_GROUPS` distinct values, numbers are binned by quartile and the rarest strings are
    merged. A column of mostly rare strings gives no groups. Each case appends a note to `notes`.
    """
    column, notes = str(values.name), [] if notes is None else notes
    codes, uniques = pd.factorize(values)
    sizes = pd.Series(np.bincount(codes))
    names = _name_groups(column, pd.Series(uniques, dtype="str"), sizes)
    numeric = pd.to_numeric(names, errors="coerce")
    if (count := names[names != NOT_RECORDED].nunique()) > MAX_GROUPS:
        if np.isfinite(numeric[names != NOT_RECORDED]).all():
            notes.append(f"{column} holds {count:,} numbers, so its groups are their quartiles.")
            names = _name_quartiles(numeric, sizes)
        elif sizes.groupby(names).sum().nlargest(MAX_GROUPS).sum() < sizes.sum() / 2:
            notes.append(f"{column} holds {count:,} rare values, as ids do, so it gives no groups.")
            return {}
        else:
            notes.append(f"{column} holds {count:,} values; all but {MAX_GROUPS} form one group.")
            most_common = sizes.groupby(names).sum().drop(NOT_RECORDED, errors="ignore")
            retained = [*most_common.nlargest(MAX_GROUPS).index, NOT_RECORDED]
            names = names.where(names.isin(retained), OTHER)
    position = {name: index for index, name in enumerate([*AGE_BANDS, OTHER, NOT_RECORDED])}
    minimum = numeric.fillna(np.inf).groupby(names).min()
    order = sorted(minimum.index, key=lambda name: (position.get(name, -1), minimum[name], name))
    return {name: values.index[(names == name).to_numpy()[codes]].to_numpy() for name in order}


def _name_groups(column: str, uniques: pd.Series, sizes: pd.Series) -> pd.Series:
    if column in METADATA_NAMES:
        return uniques.map(lambda value: _standardize_value(column, value))
    # `None` or `NA` may be a real category, so only an empty string counts as not recorded.
    uniques = uniques.str.strip().str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
    table = pd.DataFrame({"size": -sizes, "name": uniques})
    by_size = table.sort_values(["size", "name"])["name"]
    most_common = by_size.groupby(by_size.str.casefold()).transform("first").sort_index()
    return most_common.where(most_common != "", NOT_RECORDED)


def _standardize_value(column: str, value: str) -> str:
    if column == "age" and (years := parse_age(value)) is not None:
        return next(band for band, end in AGE_BANDS.items() if years < end)
    # A number that is not a valid age is an error. Text such as "child" or "40-49" is an age band.
    is_invalid_age = column == "age" and AGE_PATTERN.fullmatch(normalize_metadata_value(value))
    if value.upper() in _MISSING_VALUES or is_invalid_age:
        return NOT_RECORDED
    return _SEXES.get(parse_sex(value) or "", value.upper()) if column == "sex" else value.upper()


def _name_quartiles(numeric: pd.Series, sizes: pd.Series) -> pd.Series:
    known = numeric.dropna()
    quartiles = np.quantile(known.repeat(sizes[known.index]), (0.25, 0.5, 0.75))
    bands = known.groupby(np.searchsorted(quartiles, known))
    low, high = (bands.transform(reduction).map("{:.8g}".format) for reduction in ("min", "max"))
    return (low + " to " + high).reindex(numeric.index, fill_value=NOT_RECORDED)


class Subgroup:
    """The default rule's metrics on some rows of an evaluation from `restrict_to_findings`."""

    def __init__(self, evaluation: Evaluation, rows: np.ndarray) -> None:
        self._evaluation, self._rows = evaluation, rows
        self._is_finding = get_finding_label_mask(evaluation)
        self._totals = map_statistics(sum_examples, self._build_summands())
        areas = compute_curve_areas(*self._get_scores_and_truth())
        self.point_estimates = self._compute_metrics(self._totals, areas)

    def _index_by_label(self, values: Sequence[Any] | np.ndarray) -> dict[str, Any]:
        labels = self._evaluation.examples.hierarchy.labels
        indices = np.flatnonzero(self._is_finding).tolist()
        return {labels[index]: values[index] for index in indices}

    def _select_rows(self, table: np.ndarray) -> np.ndarray:
        return table.T.take(self._rows, axis=-1).T

    def _get_scores_and_truth(self) -> tuple[np.ndarray, np.ndarray]:
        examples = self._evaluation.examples
        return self._select_rows(examples.ranking_scores), self._select_rows(examples.truth)

    def _build_summands(self) -> Statistics:
        outcome = self._evaluation.default_outcome
        true = self._select_rows(self._evaluation.is_true)
        decided = self._select_rows(outcome.predicted_mask)
        return {
            "examples": np.ones(len(true)),
            "severity": self._select_rows(outcome.per_example["severity"]),
            "decided": decided.sum(axis=1, dtype=np.int32),
            "true": true,
            "hits": true & decided,
        }

    def _compute_metrics(self, totals: Statistics, areas: np.ndarray) -> Statistics:
        true, hits = (totals[name].sum(axis=-1) for name in ("true", "hits"))
        sensitivity = safe_divide(totals["hits"], totals["true"]).T
        return {
            "auroc": macro_mean(areas[0]),
            "severity": safe_divide(totals["severity"], totals["examples"]),
            "recall": safe_divide(hits, true),
            "precision": safe_divide(hits, totals["decided"]),
            "positives_per_example": safe_divide(true, totals["examples"]),
            "sensitivity": self._index_by_label(sensitivity),
        }

    def build_metric_fn(self) -> MetricFn:
        areas, summands = WeightedAreas(*self._get_scores_and_truth()), self._build_summands()

        def compute_draws(weights: np.ndarray) -> Statistics:
            weights = weights.take(self._rows, axis=0)
            return self._compute_metrics(bootstrap.sum_weighted(weights, summands), areas(weights))

        return compute_draws

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        patients, summands = patients[self._rows], self._build_summands()
        truth = self._select_rows(self._evaluation.examples.truth)
        counts = intervals.LabelPatientCounts(patients, truth)
        positive_count = count_patients(patients, summands["true"].any(axis=1))
        return {
            "auroc": counts.build_macro_estimator("auroc"),
            "severity": build_estimator(count_patients(patients, summands["severity"])),
            "recall": build_rate_estimator(positive_count),
            "precision": build_rate_estimator(count_patients(patients, summands["decided"])),
            "positives_per_example": build_estimator(positive_count),
            "sensitivity": self._index_by_label(list(map(build_rate_estimator, counts.positives))),
        }

    def build_section(self, estimates: Statistics | None = None) -> Group:
        metrics: schema.GroupStatistics[Number] = map_statistics(to_number, self.point_estimates)
        positives = self._index_by_label(self._totals["true"].astype(int).tolist())
        group: Group = {"examples": len(self._rows), **metrics, "positives": positives}
        if estimates:
            group["intervals"] = bootstrap.compute_intervals(estimates)
        return group


class SubgroupAnalysis:
    """The metrics {column: {group: metrics}} of each column with at least two groups.

    Attributes:
      notes: Report notes on how columns were binned, merged or skipped.
    """

    def __init__(self, evaluation: Evaluation, columns: Sequence[str] | None = None) -> None:
        """Groups by `columns`, which defaults to all columns of the examples' metadata."""
        self.notes: list[str] = []
        self._groups = {}
        metadata = evaluation.examples.metadata
        for column in columns or metadata.columns:
            members = group_rows(metadata[column][evaluation.is_scored], self.notes)
            if len(members) > 1:
                subgroups = {name: Subgroup(evaluation, rows) for name, rows in members.items()}
                self._groups[str(column)] = subgroups
            elif members and column in evaluation.examples.group_by:
                self.notes.append(f"{column} is the same in every row, so it gives no groups.")
        self.point_estimates = map_statistics(lambda group: group.point_estimates, self._groups)

    def build_metric_fn(self) -> MetricFn:
        metric_fns = map_statistics(Subgroup.build_metric_fn, self._groups)
        return lambda weights: map_statistics(lambda metric_fn: metric_fn(weights), metric_fns)

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        return map_statistics(lambda group: group.build_estimators(patients), self._groups)

    def build_section(self, estimates: Statistics | None = None) -> dict[str, dict[str, Group]]:
        """Returns the report's "groups" section, with intervals if `estimates` is given."""
        return map_statistics(Subgroup.build_section, self._groups, *filter(None, [estimates]))


def describe_disparities(columns: Statistics) -> dict[str, Disparities]:
    """Returns each column's overall and per-label disparity, from {column: {group: estimates}}."""
    disparities: dict[str, Disparities] = {}
    for column, groups in columns.items():
        labels, by_label = next(iter(groups.values()))["sensitivity"], {}
        for label in labels:
            sensitivities = {name: group["sensitivity"][label] for name, group in groups.items()}
            by_label[label] = find_largest_disparity(sensitivities, len(columns) * len(labels))
        recalls = {name: group["recall"] for name, group in groups.items()}
        overall = find_largest_disparity(recalls, len(columns))
        disparities[column] = {"recall": overall, "sensitivity": by_label}
    return disparities


def find_largest_disparity(
    proportions: Mapping[str, Proportion], test_count: int = 1
) -> Disparity | None:
    """Returns the largest significant disparity between two groups, or else the largest overall.

    The interval is Bonferroni-corrected for selecting among all pairs.

    Args:
      proportions: The estimates by group. Groups below `MIN_PATIENTS` are skipped, and the result
        is None if fewer than two remain.
      test_count: The number of disparities tested together, for which "is_clear" also corrects.
    """
    names = [name for name, item in proportions.items() if item.patient_count >= MIN_PATIENTS]
    if len(names) < 2:
        return None
    compared, pairs = [proportions[name] for name in names], len(names) * (len(names) - 1) / 2
    lows, strict_lows = (
        intervals.compute_difference_bounds(compared, 1 - (1 - intervals.CONFIDENCE_LEVEL) / tests)
        for tests in (pairs, pairs * test_count)
    )
    values = np.array([item.value for item in compared])
    differences = values[:, None] - values
    np.fill_diagonal(differences, -np.inf)
    # Rank first by significance under the full correction, then by pairwise significance.
    rank = differences + 2 * (lows > 0) + 2 * (strict_lows > 0)
    high, low = np.unravel_index(rank.argmax(), rank.shape)
    return {
        "lower": names[low],
        "higher": names[high],
        "difference": float(differences[high, low]),
        "interval": [float(lows[high, low]), float(-lows[low, high])],
        "is_clear": bool(strict_lows[high, low] > 0),
    }


def describe_cohort(
    labels: Sequence[str],
    truth: np.ndarray,
    patients: pd.Series | None,
    metadata: pd.DataFrame,
    images: int,
) -> Cohort:
    """Returns the cohort characteristics (a paper's Table 1) of one split.

    Args:
      labels: The L label names.
      truth: The labels [N, L]: 1, 0, or -1 for unknown.
      patients: The patient ids [N], with "" for a missing id, or None if there are none.
      metadata: N rows of string columns, by which the examples are counted.
      images: The number of images, which exceeds N if an example is a study.
    """
    codes = None if patients is None else _encode_patients(patients)

    def count_distinct(rows: np.ndarray | slice) -> int | None:
        return None if codes is None else int(np.count_nonzero(np.bincount(codes[rows])))

    def count_by_label(mask: np.ndarray) -> dict[str, int]:
        return dict(zip(labels, sum_examples(mask).astype(int).tolist(), strict=True))

    return {
        "examples": len(truth),
        "images": images,
        "patients": count_distinct(slice(None)),
        "age_quartiles": _compute_age_quartiles(metadata["age"]) if "age" in metadata else None,
        "groups": {
            str(column): {
                name: {"examples": len(rows), "patients": count_distinct(rows)}
                for name, rows in group_rows(values).items()
            }
            for column, values in metadata.items()
        },
        "positives": count_by_label(truth == 1),
        "known": count_by_label(truth >= 0),
    }


def _encode_patients(patients: pd.Series) -> np.ndarray:
    """Returns integer patient codes. An example without an id counts as a separate patient."""
    codes = pd.factorize(patients)[0]
    return np.where((patients == "").to_numpy(), len(codes) + np.arange(len(codes)), codes)


def _compute_age_quartiles(ages: pd.Series) -> list[float] | None:
    codes, uniques = pd.factorize(ages)
    years = np.array(list(map(parse_age, uniques)), float)[codes]
    known = years[~np.isnan(years)]
    return np.quantile(known, (0.25, 0.5, 0.75)).tolist() if len(known) else None
