"""Scores class activation maps by the pointing game: how often their peak is in a labeled box."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy

from sevjax.data.decoding import Split
from sevjax.models.network import find_peaks
from sevjax.schemas.report import HitRate, Localization


def compute_box_hits(boxes: pd.DataFrame, points: np.ndarray) -> pd.Series:
    """Returns, for each (id, label), whether any of its boxes contains that row's point (x, y)."""
    corner, size = boxes[["x", "y"]].to_numpy(float), boxes[["width", "height"]].to_numpy(float)
    is_inside = ((corner <= points) & (points <= corner + size)).all(-1)
    return pd.Series(is_inside, boxes.index).groupby([boxes["id"], boxes["label"]]).any()


def evaluate_localization(
    compute_maps: Callable[[Split], np.ndarray],
    split: Split,
    boxes: pd.DataFrame,
    label_names: Sequence[str],
    get_coverage: Callable[[int], float],
) -> Localization | None:
    """Returns the hit rates of the maps' peaks and of the image center, or None without boxes.

    Args:
      compute_maps: Returns a split's [N, H, W, L] activation maps.
      split: The images.
      boxes: As in `Dataset.boxes`.
      label_names: The L labels.
      get_coverage: Maps H to the fraction of the image's height that an activation map covers.
    """
    boxes = boxes[boxes["id"].isin(split.ids) & boxes["label"].isin(label_names)]
    if boxes.empty:
        return None
    split = split.take(np.flatnonzero(np.isin(split.ids, boxes["id"])))
    maps = compute_maps(split)
    rows = pd.Index(split.ids).get_indexer(boxes["id"])
    labels = pd.Index(label_names).get_indexer(boxes["label"])
    peaks = np.asarray(find_peaks(jnp.asarray(maps[rows, :, :, labels])))
    peak_hits = compute_box_hits(boxes, get_coverage(maps.shape[1]) * peaks)
    return {
        "findings": len(peak_hits),
        "map_size": maps.shape[1],
        "peak": _describe_hits(peak_hits),
        "centre": _describe_hits(compute_box_hits(boxes, np.array([0.5, 0.5]))),
    }


def _describe_hits(hits: pd.Series) -> HitRate:
    interval = scipy.stats.binomtest(int(hits.sum()), len(hits)).proportion_ci()
    return {
        "hit_rate": float(hits.mean()),
        "interval": list(map(float, interval)),
        "per_label": hits.groupby("label").mean().to_dict(),
    }
