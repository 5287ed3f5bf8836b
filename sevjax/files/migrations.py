"""Upgrades JSON that earlier releases stored, so that other modules see only the current shape."""

from collections.abc import Callable, Mapping
from typing import Any

from sevjax.files.names import is_finding

type Json = dict[str, Any]

# Config keys added after format 1, each with the value that reproduces the behavior before it
# existed, whatever its default is now. Every new key needs an entry. No entry may ever change:
# stored runs and default directory names depend on them.
ADDED_KEYS: dict[str, Any] = {
    "data.patient_column": "",
    "data.patient_pattern": "",
    "data.missing_patients": "refuse",
    "data.copies": "group",
    "data.folds": 0,
    "data.fold": 1,
    "data.votes": "majority",
    "model.labels": "",
    "model.input_scaling": "none",
    "model.pooling": "average",
    "train.recipe": "plain",
    "train.head_learning_rate": 0.0,
    "train.layer_decay": 1.0,
    "train.warm_up": 0.3,
    "train.clip_norm": 0.0,
    "train.ema_span": 0.0,
    "train.stochastic_depth": 0.0,
    "train.crop": 0.0,
    "train.brightness": 0.0,
    "train.contrast": 0.0,
    "evaluation.harm": "",
    "evaluation.costs": "",
    "evaluation.grades": "",
    "evaluation.rule": "crm",
    "evaluation.max_missed": 0.0,
    "evaluation.min_recall": "",
    "evaluation.rule_out": 0.0,
    "evaluation.confidence": 0.95,
    "evaluation.calibration_fraction": 0.2,
    "evaluation.group_by": [],
    "evaluation.unit": "image",
    "evaluation.normal_labels": "",
}


def upgrade_config(config: Mapping[str, Any]) -> Json:
    """Returns a nested `config` with each missing key set to its value in `ADDED_KEYS`."""
    upgraded = _copy_sections(config)
    for key, legacy_value in ADDED_KEYS.items():
        section, name = key.split(".")
        if isinstance(upgraded.setdefault(section, {}), dict):
            upgraded[section].setdefault(name, legacy_value)
    return upgraded


def downgrade_config(config: Mapping[str, Any]) -> Json:
    """Returns a nested `config` as the oldest release that could run it would store it."""
    downgraded = _copy_sections(config)
    for key, legacy_value in ADDED_KEYS.items():
        section, name = key.split(".")
        if downgraded[section].get(name) == legacy_value:
            del downgraded[section][name]
    return {name: section for name, section in downgraded.items() if section != {}}


def _copy_sections(config: Mapping[str, Any]) -> Json:
    return {key: dict(item) if isinstance(item, Mapping) else item for key, item in config.items()}


def upgrade_identity(identity: Json) -> Json:
    """Upgrades `sevjax_run.json`. Releases that stored no precision trained in float32 on CPU.

    Up to version 0.2, a source checksum ("helpers") identified a custom module, and no "probe". The
    added key "predates_recipes" marks a run from a release with other config defaults.
    """
    config, defaults = identity["config"], {"probe": None, "helpers": None, "precision": "float32"}
    upgraded = defaults | identity | {"config": upgrade_config(config)}
    return upgraded | {"predates_recipes": "recipe" not in config["train"]}


def upgrade_policy(policy: Mapping[str, Any]) -> Json:
    """Upgrades a policy, from its own file, `model.json` or a Laplace file."""
    unset = dict.fromkeys(("refer_above", "unfamiliar_signal", "unfamiliar_above", "familiar"))
    defaults = {"rule": "crm", "reads_node_columns": False, "confidence": 0.95, **unset}
    return defaults | _build_input_keys(policy["hierarchy"]["labels"]) | dict(policy)


def downgrade_policy(policy: Json) -> Json:
    """Returns `policy` for resuming a run that was started before normal labels were recorded."""
    return policy | _build_input_keys(policy["hierarchy"]["labels"])


def _build_input_keys(labels: list[str]) -> Json:
    """Returns the keys that reproduce a policy which did not record what it was fitted on."""
    normal_labels = [label for label in labels if not is_finding(label)]
    return {"normal_labels": normal_labels, "asymmetric_costs": False, "unit": None, "scores": None}


def upgrade_head(head: Mapping[str, Any]) -> Json:
    """Upgrades the "head" of `model.json`."""
    return {"inclusive_parents": [], "cost_matrix": [], "grade_order": [], **head}


def upgrade_leakage_entry(entry: Json) -> Json:
    """Upgrades one of the "parts" of `seen.json`."""
    return {"only_calibrated": [], "perceptual": []} | entry


def upgrade_model(
    model: Json, read_config: Callable[[], Json], read_report: Callable[[], Json]
) -> Json:
    """Upgrades `model.json`.

    Args:
      model: The stored content.
      read_config: Returns the run's config, or {} if the file is missing. The first release stored
        the architecture only there, so a copy of its model without it has no "blueprints".
      read_report: Likewise for the report, where that release stored the tuned thresholds.

    Returns:
      The current shape. "decisions" is kept beside the "policy" built from it, because its referral
      threshold may need refitting on the validation table, which `load_policy` does.
    """
    defaults: Json = {"probe": None, "helpers": None, "backbone_draws": None, "blueprints": []}
    upgraded = defaults | model
    if "head" in model:
        upgraded["head"] = upgrade_head(model["head"])
    if "blueprints" not in model and (config := read_config()):
        spec = {"name": config["model"]["name"], "image_size": config["data"]["image_size"]}
        upgraded["blueprints"] = [spec | {"scaling": None, "pooling": "average"}]
    if "policy" not in model and "decisions" in model:
        upgraded["policy"] = _convert_decisions(model, read_report().get("tuned_thresholds"))
    return upgraded


def build_grade_costs(grade_count: int) -> list[list[int]]:
    """Returns the only cost matrix that existed before policies: the steps between grades."""
    return [[abs(true - decided) for decided in range(grade_count)] for true in range(grade_count)]


def _convert_decisions(model: Json, thresholds: Mapping[str, float] | None) -> Json:
    """Returns the policy that the run's report was scored with."""
    decisions, head, hierarchy = model["decisions"], model["head"], model["hierarchy"]
    labels, is_graded = hierarchy["labels"], head["options"]["name"] == "kappa"
    top_nodes = [name for name, parent in hierarchy["edges"] if not parent]
    roots = ["", *top_nodes] if len(top_nodes) == 1 else [""]
    is_flat = all(parent in roots for _, parent in hierarchy["edges"])
    return {
        "hierarchy": hierarchy,
        "multi_label": head["multi_label"],
        "costs": {
            "miss_cost": decisions["miss_cost"],
            "matrix": build_grade_costs(len(labels)) if is_graded and is_flat else None,
            "grades": list(range(len(labels))) if is_graded else None,
        },
        "rule": "crm",
        "inclusive_parents": upgrade_head(head)["inclusive_parents"],
        "reads_node_columns": True,
        "tuned_thresholds": [thresholds[label] for label in labels] if thresholds else None,
        "unfamiliar_signal": decisions["signal"],
        **{key: decisions[key] for key in ("recalibration", "refer_above", "unfamiliar_above")},
        **{"guarantees": [], "confidence": 0.95, "other_scores": [], "calibrated_on": []},
        **_build_input_keys(labels),
    }
