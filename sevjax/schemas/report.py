"""The schema of a report, which is strict JSON. This module imports only the standard library.

The manual documents each key. The metric types are generic, because a metric has the same keys as a
`Number` in a report, an `Interval` in its "intervals" and a `PairedMetric` in a comparison.
"""

from typing import Any, NotRequired, TypedDict

# The referral rate that summaries show, and its key under a report's "referral".
DEFAULT_REFERRAL_RATE = 0.2
DEFAULT_REFERRAL_KEY = str(DEFAULT_REFERRAL_RATE)
# The only rule of a report on hard-label predictions.
HARD_LABEL_RULE = "given"
# The recalibration methods.
NONE, SHARED, PER_NODE, TEMPERATURE = "none", "shared", "per_node", "temperature"
TEMPERATURE_BIAS = "temperature_bias"

# The minimum number of patients for a bootstrap interval or a disparity between groups.
MIN_PATIENTS = 5
# The minimum number of both positives and negatives for a calibration slope and intercept.
MIN_EVENTS = 10
# The keys of "withheld", which give the reason that a computable value or interval is None.
TOO_FEW_PATIENTS = f"fewer than {MIN_PATIENTS} patients bear on it"
TOO_FEW_EVENTS = f"fewer than {MIN_EVENTS} examples have the label, or lack it"
NO_VARIATION = "it is the same in every resample"
NO_CALIBRATION_LINE = "the scores are all 0 or 1, all equal, or separate the label perfectly"

# None where the statistic is undefined, or the data cannot support it.
type Number = float | None
type Interval = list[float] | None


class TaskSummary(TypedDict):
    """The scored data and the costs."""

    format: int
    task: str
    examples: int
    labels: list[str]
    miss_cost: float
    costs: str
    height: int
    default_rule: str
    normal_labels: NotRequired[list[str]]
    asymmetric_costs: NotRequired[bool]
    unit: NotRequired[str]
    group_by: NotRequired[list[str]]


class CurveAreas[T](TypedDict):
    macro: T
    per_label: dict[str, T]


class RuleStatistics[T](TypedDict):
    severity: T
    soe: T
    soe_std: T
    micro_f1: T
    macro_f1: T
    micro_f2: T
    macro_f2: T
    recall: T
    precision: T
    labels_per_example: T
    auroc: T
    auprc: T
    # Single-label data only.
    accuracy: NotRequired[T]
    mistake_severity: NotRequired[T]
    distance_at: NotRequired[dict[str, T]]
    kappa: NotRequired[T]


class LabelOutcome(TypedDict):
    severity: float
    soe: Number
    f1: Number
    recall: Number
    misses: int
    false_alarms: int


class Rule(RuleStatistics[Number]):
    per_label: dict[str, LabelOutcome]


class GroupStatistics[T](TypedDict):
    """The default rule's metrics on a subset of examples, over the labels that are findings."""

    recall: T
    precision: T
    auroc: NotRequired[T]
    severity: NotRequired[T]
    positives_per_example: NotRequired[T]
    sensitivity: NotRequired[dict[str, T]]


class DiagnosticMetrics[T](TypedDict):
    """One label's diagnostic accuracy. A comparison omits the last three keys."""

    prevalence: T
    sensitivity: T
    specificity: T
    ppv: T
    npv: T
    auroc: NotRequired[T]
    calibration_slope: NotRequired[T]
    calibration_intercept: NotRequired[T]


class CalibrationMetrics[T](TypedDict):
    nll: T
    brier: T
    ece: T


class ReferralMetrics[T](TypedDict):
    severity_removed: T
    severity_remaining: T
    positives_referred: T
    misses_left: T


class ModelStatistics[T](TypedDict):
    """The metrics that are not specific to a rule. "referral" is keyed by ranking, then by rate."""

    auroc: CurveAreas[T]
    auprc: CurveAreas[T]
    findings: NotRequired[GroupStatistics[T]]
    clinical: NotRequired[dict[str, DiagnosticMetrics[T]]]
    calibration: CalibrationMetrics[T]
    referral: dict[str, dict[str, ReferralMetrics[T]]]


class Resampling(TypedDict):
    level: float
    replicates: int
    seed: int
    resampled_by: str
    units: NotRequired[int]


class Difference(TypedDict):
    difference: Number
    interval: Interval


class RuleDifference(Difference):
    relative: Number
    relative_interval: Interval


class Intervals(Resampling, ModelStatistics[Interval]):
    rules: dict[str, RuleStatistics[Interval]]
    crm_against: dict[str, RuleDifference]
    referral_against: dict[str, Difference]
    confusion_matrix: NotRequired[dict[str, dict[str, Interval]]]


class Group(GroupStatistics[Number]):
    examples: int
    positives: NotRequired[dict[str, int]]
    intervals: NotRequired[GroupStatistics[Interval]]


class Disparity(Difference):
    """A disparity: the sensitivity in the group "higher" minus that in the group "lower"."""

    lower: str
    higher: str
    is_clear: bool


class Disparities(TypedDict):
    """The disparities between the groups of one column, over all findings and by label."""

    recall: Disparity | None
    sensitivity: dict[str, Disparity | None]


class GroupSize(TypedDict):
    examples: int
    patients: int | None


class Cohort(GroupSize):
    """One split's cohort. "groups" is keyed by column and group; the last two keys by label."""

    images: int
    age_quartiles: list[float] | None
    groups: dict[str, dict[str, GroupSize]]
    positives: dict[str, int]
    known: dict[str, int]


class UnknownLabelCounts(TypedDict):
    cells: int
    examples: int
    per_label: dict[str, int]


class Node(TypedDict):
    name: str
    parent: str | None
    height: int
    positives: int
    misses: int
    false_alarms: int


class ConfusionPair(TypedDict):
    true: str
    decided: str
    count: int
    cost: float


class WorstCase(TypedDict):
    id: str
    severity: float
    soe: float
    true: list[str]
    decided: list[str]


class ReliabilityCurve(TypedDict):
    count: list[int]
    predicted: list[Number]
    observed: list[Number]


class ReferralCurves(TypedDict):
    share: list[float]
    rankings: dict[str, ReferralMetrics[list[Number]]]


class RocCurves(TypedDict):
    false_alarm_rate: list[float]
    recall: dict[str, list[float]]


class ErrorCounts(TypedDict):
    misses: list[float]
    false_alarms: list[float]


class MissCostCurves(TypedDict):
    miss_cost: list[float]
    examples: int
    rules: dict[str, ErrorCounts]


class DecisionCurve(TypedDict):
    model: list[float]
    treat_all: list[float]
    intervals: NotRequired[list[Interval]]


class NetBenefit(TypedDict):
    threshold: list[float]
    labels: dict[str, DecisionCurve]


class Curves(TypedDict, total=False):
    reliability: ReliabilityCurve
    findings_reliability: ReliabilityCurve
    net_benefit: NetBenefit
    referral: ReferralCurves
    roc: RocCurves
    miss_cost: MissCostCurves


class TradeOff(TypedDict):
    """A bound's risk over operating points, and its cost: false alarms or the fraction retained."""

    loss: list[float]
    price: list[float]


class CheckedBound(TypedDict):
    """One guarantee, checked on the scored examples. Losses are averaged over patients."""

    kind: str
    label: str | None
    allowed: float
    calibration_patients: int
    patients: int
    observed: Number
    held: bool | None
    clearly_broken: bool
    price: float
    curve: NotRequired[TradeOff]


class GuaranteeCheck(TypedDict):
    """A policy's guarantees and their cost. "in_sample" is True if these examples fitted it."""

    confidence: float
    in_sample: bool
    bounds: list[CheckedBound]
    labels_per_example: float
    false_alarms_per_example: float
    work_saved: float
    findings: NotRequired[list[str]]
    unit: NotRequired[str]


class Uncertainty(TypedDict, total=False):
    aleatoric: float
    epistemic: float
    mutual_information: float


class Detection(TypedDict):
    auroc: float
    interval: Interval


class ConditionMetrics(Uncertainty, total=False):
    """The metrics of the test images under one corruption, or of an out-of-distribution (OOD) set.

    "detection" is keyed by OOD score, starting with the one that the `unfamiliar` flag uses.
    "flagged" is the fraction of examples with that flag.
    """

    examples: int
    accuracy: Number
    micro_f1: Number
    micro_f2: Number
    auroc: Number
    severity: Number
    flagged: float
    detection: dict[str, Detection]


class ShiftTest(TypedDict):
    """The distribution-shift test of a batch against the validation images.

    "shifted" is None if there are too few patients, and "patients" is None without patient ids.
    "auroc" is the probability that a batch example has a higher OOD score than a validation one.
    """

    shifted: bool | None
    p_value: float
    auroc: float
    examples: int
    patients: int | None


class ValidationMetrics(TypedDict):
    auroc: Number
    severity: Number


class HitRate(TypedDict):
    hit_rate: float
    interval: Interval
    per_label: dict[str, float]


class Localization(TypedDict):
    findings: int
    map_size: int
    peak: HitRate
    centre: HitRate


class DatasetSummary(TypedDict):
    """A run's dataset. The counts are keyed by split."""

    name: str
    sizes: dict[str, int]
    patients: dict[str, int]
    label_counts: dict[str, dict[str, int]]
    unknown_counts: dict[str, dict[str, int]]
    left_out: dict[str, int]
    copies: NotRequired[int]
    multi_label: bool
    channels: int
    fingerprint: str
    credit: str | None
    synthetic: bool
    notice: str | None


class Rate(TypedDict):
    count: int
    of: int
    share: Number
    interval: Interval


class CohortMetrics[T](TypedDict):
    auroc: T
    severity: T
    clinical: dict[str, DiagnosticMetrics[T]]


class CohortSummary(CohortMetrics[Number]):
    """One cohort of an external validation, on the labels that both cohorts share."""

    examples: int
    unit: str
    positives: dict[str, int]
    rates: dict[str, Rate]
    intervals: CohortMetrics[Interval]


class ExternalValidation(TypedDict):
    """The section that `sevjax evaluate` adds. "internal" is None if the run has no tables."""

    label_map: dict[str, str]
    internal_data: str
    unfamiliar_share: float
    unfamiliar_signal: str
    shift: ShiftTest | None
    internal: CohortSummary | None
    external: CohortSummary


class Timing(TypedDict):
    train_images_per_second: Number
    train_seconds: float
    compile_seconds: float


class RunSections(TypedDict, total=False):
    """The sections that training adds. The keys of "inference" and of epochs vary by method."""

    validation: ValidationMetrics
    uncertainty: Uncertainty
    unfamiliar_rate: Rate
    unfamiliar: dict[str, ConditionMetrics]
    localisation: Localization | None
    data: DatasetSummary
    external: ExternalValidation
    model: str
    pretrained: bool
    loss: str
    seed: int
    settings: dict[str, Any]
    inference: dict[str, Any]
    history: list[dict[str, Any]]
    kept_epochs: list[dict[str, Any]]
    timing: Timing
    environment: dict[str, Any]


class Report(TaskSummary, ModelStatistics[Number], RunSections):
    """The result of `sevjax.score`, which a run stores as `report.json`."""

    rules: dict[str, Rule]
    positives: dict[str, int]
    unknown: UnknownLabelCounts
    nodes: list[Node]
    confusions: list[ConfusionPair]
    worst_cases: list[WorstCase]
    recalibration: dict[str, Any]
    harms: NotRequired[dict[str, float]]
    promise: NotRequired[GuaranteeCheck]
    tuned_thresholds: NotRequired[dict[str, float]]
    notes: list[str]
    curves: Curves
    groups: dict[str, dict[str, Group]]
    gaps: NotRequired[dict[str, Disparities]]
    confusion_matrix: NotRequired[dict[str, dict[str, int]]]
    cohort: NotRequired[dict[str, Cohort]]
    withheld: NotRequired[dict[str, list[str]]]
    intervals: NotRequired[Intervals]
