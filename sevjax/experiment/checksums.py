"""Checksums of a run's test set and costs, which distinguish runs without naming an image."""

import collections
import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.migrations import build_grade_costs
from sevjax.files.storage import read_json, read_versioned_json, wrap_schema_errors
from sevjax.metrics.comparability import ComparisonSignature, get_comparison_signature

if TYPE_CHECKING:
    from sevjax.data.decoding import Split


def compute_image_checksum(split: "Split") -> int:
    """Returns a checksum of each (id, decoded image) pair that is independent of the row order."""
    return sum(
        zlib.crc32(split.get_images([row]).data, zlib.crc32(image_id.encode(errors="replace")))
        for row, image_id in enumerate(split.ids)
    )


def read_checksums(
    run: RunDirectory, config: Mapping[str, Any], report: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the checksums that can be computed from the existing files of `run`."""
    checksums: dict[str, Any] = {"prices": _hash_json(_canonicalize_costs(run, report))}
    if run.truth_file.is_file():
        checksums["truth"] = _hash_json(_canonicalize_truth(run.truth_file, report["labels"]))
    if run.is_started:
        data = read_json(run.identity_file)["data"]
        checksums["image_shape"] = [config["data"]["image_size"], report["data"]["channels"]]
        names = {"pixels": "all_pixels", "test_pixels": "test_pixels"}
        checksums |= {name: data[key] for key, name in names.items() if key in data}
    return checksums


def read_run_signature(run_path: Path) -> ComparisonSignature:
    """Returns the properties that determine whether a finished run is comparable with another."""
    run = RunDirectory(run_path)
    report = read_versioned_json(run.report_file)
    config = read_json(run.config_file) if run.config_file.is_file() else {}
    with wrap_schema_errors(run, "a finished run"):
        row = {"config": config, "report": report, "checksums": read_checksums(run, config, report)}
        return get_comparison_signature(row)


def _hash_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _canonicalize_truth(file: Path, labels: list[str]) -> list[Any]:
    from sevjax.tables import io  # Deferred: reading a stored grid must not import pandas.

    table = io.read_table(file)
    truth = io.parse_numeric_columns(table, sorted(labels)).astype(np.int8)
    return sorted(zip(table.iloc[:, 0], (row.tobytes().hex() for row in truth), strict=True))


def _canonicalize_costs(run: RunDirectory, report: Mapping[str, Any]) -> list[Any]:
    """Returns the misclassification costs, independent of label order and inner node names."""
    labels = report["labels"]
    if report["costs"] == "matrix":
        costs = run.read_model()["policy"]["costs"] if run.has_model else None
        matrix = np.array(costs["matrix"] if costs else build_grade_costs(len(labels)), float)
        return matrix[np.ix_(*[np.argsort(labels)] * 2)].tolist()
    nodes, descendants = report["nodes"], collections.defaultdict[str | None, list[str]](list)
    # `nodes` lists the labels' leaves first, then the inner nodes by increasing height.
    for index, node in enumerate(nodes):
        descendants[node["name"]] += labels[index : index + 1]
        descendants[node["parent"]] += descendants[node["name"]]
    subtrees = sorted((sorted(descendants[node["name"]]), node["height"]) for node in nodes)
    return [report.get("height"), subtrees]
