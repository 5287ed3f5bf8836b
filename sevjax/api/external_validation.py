"""`sevjax.evaluate`: external validation of a finished run."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sevjax.api.runs import load_run
from sevjax.data.dataset import load_evaluation_data, read_evaluation_records
from sevjax.data.options import ALL_SPLITS, FEATURE_SOURCES, RUN_DEFINED_OPTIONS, DataOptions
from sevjax.data.records import select_labels
from sevjax.errors import InputError, validate_choice
from sevjax.evaluation.external import assess_external, exclude_overlap, get_active_policy
from sevjax.experiment.policies import PolicySource
from sevjax.experiment.redaction import redact_config
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.names import IMAGE, UNITS
from sevjax.files.storage import write_json
from sevjax.prediction.predictor import PathLike, Predictor
from sevjax.reporting.page import write_html
from sevjax.schemas.report import Report
from sevjax.tables.label_maps import LabelMapSource, read_label_map


def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    *,
    label_map: LabelMapSource = None,
    out: PathLike | None = None,
    split: str = ALL_SPLITS,
    drop_seen: bool = False,
    policy: PolicySource | None = None,
    config: PathLike | None = None,
    samples: int | None = None,
    group_by: Sequence[str] | str = (),
    unit: str | None = None,
    force: bool = False,
    **settings: Any,
) -> Report:
    """Scores a finished run on an external dataset. Nothing is fitted to that dataset.

    Args:
      run: The run directory.
      data: The dataset's directory or table. By default the run's own, with the run's settings.
      label_map: A table with the columns `theirs` (an external label) and `ours`, or such a dict.
        `ours` is a label, an inner node, "no finding" or "unknown". Equal names need no row.
      out: A directory for the tables, `report.json` and the page. By default nothing is written.
      split: "all" the examples, or only those of "train", "validation" or "test".
      drop_seen: Excludes, and counts, the patients that the run learned from.
      policy: A policy from `sevjax.calibrate`, to use instead of the run's own.
      config: For a run of your own Flax module, the config file that defines it.
      samples: The number of weight samples per example. By default, as in the run's report.
      group_by: Columns or DICOM tags, for each subgroup's sensitivity and the disparities.
      unit: "study" pools each study's images before deciding; "image" does not.
      force: Overwrites existing files in `out`.
      **settings: The `data.*` settings, such as `name="folders"` and `patient_pattern`.
        `split_protocol` sets `data.split`.

    Returns:
      A run's report, whose key "external" holds the internal and the external metrics.

    Raises:
      InputError: An external label is not mapped, or the run trained on some of these patients.

    Example:
      >>> cohorts = sevjax.evaluate("runs/first", split="test")["external"]
      >>> cohorts["internal"]["auroc"] == cohorts["external"]["auroc"]
      True
    """
    output = None if out is None else _open_output_directory(out, force)
    model = load_run(run, config=config, samples=samples, policy=policy)
    options, is_run_data = _resolve_data_options(model, data, settings)
    run_options, policy = model.experiment.evaluation, get_active_policy(model)
    group_by = [group_by] if isinstance(group_by, str) else list(group_by)
    group_by = group_by or (run_options.group_by if is_run_data else ())
    validate_choice("`unit` (--unit)", unit or IMAGE, UNITS)
    unit = policy.resolve_unit(unit) or (run_options.unit if is_run_data else IMAGE)

    records, metadata = read_evaluation_records(options, split, group_by, unit)
    labels = select_labels(records, options)[0]
    mapping, label_notes = read_label_map(label_map, labels, policy.hierarchy, policy.multi_label)
    external = load_evaluation_data(records, metadata, options, split, group_by, unit)
    expected_count = model.saved_model.channel_count
    if (feature_count := external.dataset.test.image_shape[1]) != expected_count:
        raise InputError(
            f"{records.origin} has {feature_count:,} features per example, and the run takes "
            f"{expected_count:,}. Extract them with the model that extracted the run's."
        )
    directory = RunDirectory(Path(run).expanduser())
    external, overlap_notes = exclude_overlap(directory, policy, external, mapping, drop_seen)
    report = assess_external(directory, model, external, mapping, group_by, unit, output)
    report["notes"] += label_notes + overlap_notes
    external_settings = redact_config({"data": dataclasses.asdict(options)})["data"]
    report["settings"] = redact_config(model.experiment.to_json())
    report["settings"]["external"] = external_settings | {"images": split}
    if output is not None:
        write_html(output.page_file, report)
        write_json(output.report_file, report, private=True)
    return report


def _open_output_directory(path: PathLike, force: bool) -> RunDirectory:
    output = RunDirectory(Path(path).expanduser())
    if output.is_started or output.has_model:
        raise InputError(f"{output} is a run directory. Choose another `out` (--out).")
    if not force and (existing := [file for file in output.evaluation_files if file.exists()]):
        raise InputError(f"{existing[0]} exists. Choose another `out`, or pass force=True.")
    return output


def _resolve_data_options(
    model: Predictor, data: PathLike | None, settings: Mapping[str, Any]
) -> tuple[DataOptions, bool]:
    """Returns the options, and whether they name the run's own data and so inherit its settings."""
    base, excluded = model.experiment.data, (*RUN_DEFINED_OPTIONS, "split")
    names = [field.name for field in dataclasses.fields(base) if field.name not in excluded]
    for name in settings:
        validate_choice("A data setting", name, [*names, "split_protocol"])
    overrides = {"split" if name == "split_protocol" else name: settings[name] for name in settings}
    if data is not None:
        overrides["dir"] = os.fspath(data)
    if not isinstance(overrides.get("labels", ""), str):
        overrides["labels"] = "|".join(overrides["labels"]) + "|"
    paths = base.dir, overrides.get("dir", base.dir)
    is_same_path = len({Path(path).expanduser().resolve() for path in paths}) == 1
    is_run_data = overrides.setdefault("name", base.name) == base.name and is_same_path
    if (overrides["name"] in FEATURE_SOURCES) != base.has_features:
        kind = "features" if base.has_features else "images"
        raise InputError(f"The run takes {kind}, which --name {overrides['name']} lacks.")
    channel_count = base.channels if base.has_features else model.saved_model.channel_count
    overrides |= {"image_size": base.image_size, "channels": channel_count}
    return dataclasses.replace(base if is_run_data else DataOptions(), **overrides), is_run_data
