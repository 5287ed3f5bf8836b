"""Loads configs, applies overrides and defaults, and validates the result as an `Experiment`."""

import ast
import dataclasses
import importlib.resources
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from sevjax.config.options import Experiment
from sevjax.config.recipes import AUTO, AUTOMATIC_KEYS, apply_recipe
from sevjax.config.user_code import report_user_errors
from sevjax.data.options import FEATURE_SOURCES
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.migrations import upgrade_config
from sevjax.files.storage import read_json
from sevjax.models.architectures import CUSTOM
from sevjax.models.backbones.linear import LINEAR

_DEFAULTS = Experiment()
SECTIONS = {name: type(section) for name, section in vars(_DEFAULTS).items() if name != "seed"}
DEFAULTS: dict[str, Any] = traverse_util.flatten_dict(dataclasses.asdict(_DEFAULTS), sep=".")
UNRESOLVED_DEFAULTS = DEFAULTS | dict.fromkeys(AUTOMATIC_KEYS, AUTO)
TUPLE_ITEM_TYPES = {
    "inference.member_runs": str,
    "evaluation.noise_levels": float,
    "evaluation.group_by": str,
}
# The keys whose values are paths. A shell does not expand the ~ in --flag=~/path.
PATH_KEYS = (
    "model.weights",
    "train.start_from",
    "inference.member_runs",
    "evaluation.foreign_dir",
    "evaluation.costs",
)

# These apply if `demonstration = True` without `data.dir`. They run offline in minutes on a CPU.
DEMONSTRATION_SETTINGS = {
    "data.name": "phantoms",
    "data.image_size": 48,
    "model.name": "densenet_small",
    "model.pretrained": False,
    "train.epochs": 8,
    "train.learning_rate": 4e-3,
    "inference.samples": 16,
    "inference.beta": 0.01,
    "inference.head_beta": 1.0,
    "evaluation.unfamiliar_images": 96,
}


def default_config() -> ConfigDict:
    """Returns the default settings, locked so that assigning a misspelled key raises an error."""
    config = traverse_util.unflatten_dict(UNRESOLVED_DEFAULTS, sep=".") | {"demonstration": False}
    return ConfigDict(config, type_safe=False).lock()


def find_config(path: str | os.PathLike[str]) -> Path:
    """Returns `path` if it exists, or else the package's bundled copy of `configs/NAME.py`."""
    path, package = Path(path).expanduser(), Path(str(importlib.resources.files("sevjax")))
    bundled = {
        str(file.relative_to(root)): file
        for root in (package.parent, package)
        for file in root.glob("configs/**/*.py")
    }
    if path.is_file():
        return path
    if str(path) not in bundled:
        suggestion = suggest_closest_match(str(path), bundled)
        raise InputError(f"There is no config file {path}.{suggestion}")
    return bundled[str(path)]


def load_config(path: str | os.PathLike[str]) -> ConfigDict:
    """Returns the result of a config file's `get_config()`, or the settings in a `config.json`."""
    file = find_config(path)
    if file.suffix == ".json":
        with report_user_errors([], str(file)):
            return ConfigDict(upgrade_config(read_json(file)), type_safe=False)
    config = call_config_function(file, "get_config")
    if not isinstance(config, ConfigDict):
        raise InputError(f"{file}: get_config() must end with `return config`.")
    return config


def execute_config(file: Path) -> dict[str, Any]:
    """Runs a config file and returns its globals. An error is reported with its line number."""
    with report_user_errors([str(file)], str(file)):
        return runpy.run_path(str(file))


def call_config_function(file: Path, function_name: str, *arguments: Any) -> Any:
    definitions = execute_config(file)
    if function_name not in definitions:
        raise InputError(f"{file} defines no {function_name}().")
    with report_user_errors([str(file)], str(file)):
        return definitions[function_name](*arguments)


def resolve(
    config: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Experiment:
    """Applies `overrides` and the automatic settings to `config`, and validates the result.

    Args:
      config: The nested settings, as returned by `default_config` or `load_config`.
      overrides: Maps dotted keys to values, or to their command-line strings.

    Raises:
      InputError: A key is unknown, or a value has the wrong type or is out of range.
    """
    file_settings = traverse_util.flatten_dict(ConfigDict(config).to_dict(), sep=".")
    demonstration = file_settings.pop("demonstration", False)
    explicit = {key: _parse_setting(key, value) for key, value in (overrides or {}).items()}
    configured = {key: _parse_setting(key, value) for key, value in file_settings.items()}
    settings = UNRESOLVED_DEFAULTS | configured | explicit
    if "data.dir" in explicit and not explicit["data.dir"].strip():
        raise InputError("data.dir is empty. Set it to the data directory, or omit the flag.")
    if settings["data.name"] in FEATURE_SOURCES:
        settings |= _get_feature_settings(settings, demonstration) | explicit
    elif demonstration and not settings["data.dir"]:
        settings |= _get_demonstration_settings(explicit) | explicit
    nested = traverse_util.unflatten_dict(apply_recipe(settings), sep=".")
    sections = {name: options(**nested[name]) for name, options in SECTIONS.items()}
    return Experiment(seed=nested["seed"], **sections)


def _get_feature_settings(settings: Mapping[str, Any], demonstration: bool) -> dict[str, Any]:
    """Returns the settings for feature vectors, which take no backbone and no augmentation."""
    changes: dict[str, Any] = {"train.augmentation": 0.0, "evaluation.unfamiliar_images": 0}
    if settings["model.name"] != CUSTOM:
        changes |= {"model.name": LINEAR, "model.pretrained": False}
    is_synthetic = demonstration and not settings["data.dir"]
    return changes | ({"data.name": "ecg_phantoms"} if is_synthetic else {})


def _get_demonstration_settings(explicit: Mapping[str, Any]) -> dict[str, Any]:
    if explicit.get("data.name", "phantoms") != "phantoms":
        return {}
    if explicit.get("model.pretrained") or "model.weights" in explicit:
        # The small network has no pretrained weights, and its learning rate would destroy them.
        preserved = ("model.name", "model.pretrained", "train.learning_rate")
        return {key: value for key, value in DEMONSTRATION_SETTINGS.items() if key not in preserved}
    return DEMONSTRATION_SETTINGS


def _parse_setting(key: str, value: Any) -> Any:
    """Converts `value` to the type of the default of `key`."""
    if key not in DEFAULTS:
        raise InputError(f"There is no config key {key!r}.{suggest_closest_match(key, DEFAULTS)}")
    if DEFAULTS[key] is None or (key in AUTOMATIC_KEYS and value == AUTO):
        return value
    if key not in TUPLE_ITEM_TYPES:
        return _parse_scalar(key, value, type(DEFAULTS[key]))
    if isinstance(value, str):
        value = [item.strip(" '\"") for item in value.strip("()[]").split(",") if item.strip()]
    items = value if isinstance(value, tuple | list) else [value]
    return tuple(_parse_scalar(key, item, TUPLE_ITEM_TYPES[key]) for item in items)


def _parse_scalar(key: str, value: Any, expected_type: type) -> Any:
    parsed = os.fspath(value) if isinstance(value, os.PathLike) else value
    if key in PATH_KEYS and isinstance(parsed, str):
        return os.path.expanduser(parsed)  # noqa: PTH111 - Path would rewrite "" and "a/".
    if isinstance(value, str) and expected_type is not str:
        try:
            parsed = ast.literal_eval(value.strip().capitalize())
        except (ValueError, SyntaxError, TypeError):
            parsed = None
    is_convertible = type(parsed) is int and (expected_type is float or parsed in (0, 1))
    if type(parsed) is expected_type or (is_convertible and expected_type is not str):
        return expected_type(parsed)
    type_names = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}
    raise InputError(f"{key} is {value!r}; expected {type_names[expected_type]}.")
