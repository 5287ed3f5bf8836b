"""The schema of a model comparison, which is strict JSON and reuses a report's metric types."""

from typing import NotRequired

from sevjax.schemas import report
from sevjax.schemas.report import Disparities, GroupStatistics, Number, RuleStatistics


class PairedMetric(report.Difference):
    """One metric of two models. "difference" is "second" minus "first"."""

    first: Number
    second: Number
    withheld: NotRequired[str]


class ComparedModel(report.ModelStatistics[Number]):
    """One compared model. "own_rule" repeats the metrics of its default rule."""

    name: str
    default_rule: str
    rules: dict[str, RuleStatistics[Number]]
    own_rule: RuleStatistics[Number]
    groups: NotRequired[dict[str, dict[str, GroupStatistics[Number]]]]
    gaps: NotRequired[dict[str, Disparities]]


class ModelPair(report.ModelStatistics[PairedMetric]):
    """The paired metrics of two named models. "own_rule" compares their default rules."""

    first: str
    second: str
    rules: dict[str, RuleStatistics[PairedMetric]]
    own_rule: RuleStatistics[PairedMetric]
    groups: NotRequired[dict[str, dict[str, GroupStatistics[PairedMetric]]]]


class Comparison(report.TaskSummary):
    """The result of `sevjax.compare`. The intervals of all "pairs" hold simultaneously."""

    models: list[ComparedModel]
    pairs: list[ModelPair]
    intervals: report.Resampling
    notes: list[str]


class ComparisonOfTwo(Comparison, report.ModelStatistics[PairedMetric]):
    """A comparison of two models, which repeats the single pair's metrics at the top level."""

    rules: dict[str, RuleStatistics[PairedMetric]]
    own_rule: RuleStatistics[PairedMetric]
    groups: NotRequired[dict[str, dict[str, GroupStatistics[PairedMetric]]]]
