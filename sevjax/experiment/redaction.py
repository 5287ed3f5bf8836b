"""Removes image ids, patient ids and paths from grids and reports, which are meant for sharing."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from sevjax.files.names import METADATA_NAMES
from sevjax.schemas.report import DEFAULT_REFERRAL_KEY, TaskSummary

Row = dict[str, Any]

# An allowlist of the report sections that a grid row keeps, so that a new section cannot leak.
# In each pattern, "*" matches every key at that depth and "a|b" matches either key.
_FULL_PATTERNS = (
    *TaskSummary.__annotations__,
    "harms|promise|auroc|auprc|rules|findings|positives|unknown|confusions|tuned_thresholds|intervals",
    "calibration|referral|uncertainty|unfamiliar|localisation|validation",
    "model|pretrained|loss|seed|inference|kept_epochs|timing|environment",
    "data/name|sizes|patients|label_counts|unknown_counts|left_out|copies|multi_label|channels",
    "data/fingerprint|credit|synthetic|notice",
    "groups/" + "|".join(METADATA_NAMES),
)
# The metrics that a grid's page and tables show, and those that the manual quotes.
_BRIEF_PATTERNS = (
    *TaskSummary.__annotations__,
    "harms|findings|positives|calibration|uncertainty|unfamiliar|validation|inference|timing",
    "auroc|auprc/macro",
    "rules/*/severity|soe|soe_std|micro_f1|macro_f1|recall|accuracy|kappa",
    "rules/{rule}/precision",
    "rules/{rule}/per_label/*/severity",
    f"referral/*/{DEFAULT_REFERRAL_KEY}",
    "referral/expected_severity/*/severity_remaining",
    "localisation/findings|map_size",
    "localisation/peak|centre/hit_rate|interval",
    "data/name|sizes|label_counts|fingerprint|credit|synthetic|notice",
    "intervals/level|replicates|resampled_by|units|findings|calibration",
    "intervals/auroc|auprc/macro",
    "intervals/rules/*/severity",
    "intervals/rules/{rule}/recall|precision|accuracy",
    f"intervals/referral/*/{DEFAULT_REFERRAL_KEY}/severity_removed",
)
_ROW_KEYS = "name", "model", "inference", "loss", "config", "environment", "checksums", "report"

_PATH_KEYS = "dir", "hierarchy", "weights", "start_from", "member_runs", "foreign_dir", "costs"
BUILTIN_HIERARCHIES = (
    *("chestxray14", "chexpert", "cifar100", "ecg_phantoms", "icd10cm_respiratory"),  # Bundled.
    *("icd10", "flat"),  # Built from the labels.
)
_PATH_PATTERN = re.compile(
    r"^([/~]|\.\.?[/\\]|\\\\|\w:[/\\]|\w+://)|\.(csv|tsv|txt|json|xlsx|parquet|gz|safetensors)$",
    re.IGNORECASE,
)
# A path's placeholder, or published weights at a pinned revision.
_NON_PATH_PATTERN = re.compile(r"<path \w{4}>|\w[\w.-]*/[\w.-]+@[0-9a-f]{7,40}")


def redact_row(row: Mapping[str, Any], brief: bool = False) -> Row:
    """Returns `row` without ids and paths and, if `brief`, with only the displayed metrics."""
    paths: list[str] = []
    patterns, rule = _BRIEF_PATTERNS if brief else _FULL_PATTERNS, row["report"]["default_rule"]
    key_paths = [pattern.format(rule=rule).split("/") for pattern in patterns]
    redacted = {key: row[key] for key in _ROW_KEYS if key in row}
    redacted["report"] = _select_keys(row["report"], key_paths)
    redacted = _redact_paths(redacted, "", paths)
    # A sweep over a path includes that path in the names of its runs.
    for path in sorted(paths, key=len, reverse=True):
        if "/" in path.strip("/"):
            redacted["name"] = redacted["name"].replace(path.replace("/", "-"), _mask_path(path))
    return redacted


def redact_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` with a placeholder for each path, and without `data.patient_pattern`."""
    data = {key: value for key, value in config["data"].items() if key != "patient_pattern"}
    return _redact_paths({**config, "data": data}, "", [])


def redact_run_name(name: str) -> str:
    """Redacts the name of a failed run, whose config is unavailable to identify its paths."""
    return _mask_path(name) if re.search(r"(^|_)[-~.]|[/\\]", name) else name


def _select_keys(content: Any, patterns: Sequence[Sequence[str]]) -> Any:
    if not isinstance(content, Mapping) or not all(patterns):
        return content
    selected = {}
    for key, value in content.items():
        if tails := [tail for head, *tail in patterns if head == "*" or key in head.split("|")]:
            selected[key] = _select_keys(value, tails)
    return selected


def _redact_paths(value: Any, key: str, paths: list[str]) -> Any:
    """Replaces each path in `value`, which is stored under `key`, and appends it to `paths`."""
    if key == "labels":
        return value
    if isinstance(value, Mapping):
        return {name: _redact_paths(item, name, paths) for name, item in value.items()}
    if isinstance(value, list):
        return [_redact_paths(item, key, paths) for item in value]
    if not isinstance(value, str) or not value or _NON_PATH_PATTERN.fullmatch(value):
        return value
    is_builtin = key == "hierarchy" and value.lower() in BUILTIN_HIERARCHIES
    # "costs" is a file in a config, but only the type of the costs in a report.
    if is_builtin or (key == "costs" and value in ("hierarchy", "matrix")):
        return value
    if not (key in _PATH_KEYS or _PATH_PATTERN.search(value)):
        return value
    paths.append(value)
    # The data's location does not affect the result. The other paths distinguish experiments.
    return "" if key == "dir" else _mask_path(value)


def _mask_path(path: str) -> str:
    """Returns a placeholder that is equal for equal paths, but too short to confirm a guess."""
    return f"<path {zlib.crc32(path.encode(errors='replace')) & 0xFFFF:04x}>"
