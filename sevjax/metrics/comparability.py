"""Checks whether runs are comparable, which requires the same test images, labels and costs."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

# In these datasets an id identifies one image permanently. In a user's directory it may not.
_PUBLIC_SOURCES = ("chestmnist", "chestxray14", "chexpert", "mimic_cxr", "mnist")

ComparisonSignature = Mapping[str, Any]


def get_comparison_signature(row: Mapping[str, Any]) -> ComparisonSignature:
    """Returns the fields of a grid row for `find_incompatibility`. Older runs may lack some."""
    report, data_config = row["report"], row["config"].get("data", {})
    return {
        **{key: report.get(key) for key in ("task", "examples", "positives", "miss_cost", "costs")},
        "harms": report.get("harms") or {},
        "empty_classes": report["normal_labels"] if report.get("asymmetric_costs") else [],
        "source": data_config.get("name"),
        "fingerprint": report.get("data", {}).get("fingerprint"),
        "tree": [data_config.get("hierarchy") or data_config.get("name"), report.get("height")],
        **row.get("checksums", {}),
    }


def find_incompatibility(first: ComparisonSignature, second: ComparisonSignature) -> str | None:
    """Returns a description of what makes two runs incomparable, or None if they are comparable."""

    def any_differ(*keys: str) -> bool:
        return any(first[key] != second[key] for key in keys)

    if any_differ("task") or first["positives"].keys() != second["positives"].keys():
        return "labels"
    if any_differ("examples", "positives") or not _have_same_images(first, second):
        return "test images or their truth"
    if any_differ("miss_cost", "harms", "empty_classes"):
        return "miss cost or harms"
    if any_differ("costs", "prices" if "prices" in first and "prices" in second else "tree"):
        return "hierarchy or cost matrix"
    return None


def are_comparable(rows: Iterable[Mapping[str, Any]]) -> bool:
    """Returns whether all pairs of `rows` are comparable. Their checksums may differ in kind."""
    signatures = map(get_comparison_signature, rows)
    distinct = {json.dumps(signature, sort_keys=True): signature for signature in signatures}
    pairs = itertools.combinations(distinct.values(), 2)
    return not any(find_incompatibility(first, second) for first, second in pairs)


def _have_same_images(first: ComparisonSignature, second: ComparisonSignature) -> bool:
    """Compares test sets by the strongest checksum that both have. Returns False if undecidable."""
    shared_keys = first.keys() & second.keys()

    def is_equal(key: str) -> bool:
        return key in shared_keys and first[key] == second[key]

    if "truth" in shared_keys and not is_equal("truth"):
        return False
    if is_equal("image_shape") and "test_pixels" in shared_keys:
        return is_equal("test_pixels")
    if is_equal("truth") and is_equal("source") and first["source"] in _PUBLIC_SOURCES:
        return True
    if is_equal("image_shape") and "all_pixels" in shared_keys and not is_equal("all_pixels"):
        return False
    # The fingerprint covers the ids, labels and file sizes of every split.
    return is_equal("fingerprint")
