"""Detects duplicate images, and merges the patients who share them."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from sevjax.data import perceptual_hash
from sevjax.data.images.cache import load_cached_images
from sevjax.data.options import DataOptions
from sevjax.data.patients import MIN_PATIENT_COUNT
from sevjax.data.splits import SPLITS, assign_splits, get_predefined_splits
from sevjax.errors import InputError

# Candidates are compared at this size, so that the result does not depend on `data.image_size`.
COMPARISON_SIZE = 1024
GRID_SIZE, SAMPLED_ROW_COUNT = 4, 16
# A JPEG is downscaled during decoding, which can shift an edge by half a pixel. Its block means
# then differ from a PNG's by up to this many gray levels, divided by the image size.
JPEG_TOLERANCE = 255
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe")
IMAGES_PER_CHUNK = 1024
# Images whose perceptual hashes differ in at most this many bits are decoded again and compared.
MAX_CANDIDATE_DISTANCE = 60
# Near-duplicates' thumbnails agree in local contrast (cosine similarity), and in every gray level.
MIN_CONTRAST_SIMILARITY, MAX_LEVEL_DIFFERENCE = 0.8, 24
OVERSAMPLING = 4

type SizedDecodeFn = Callable[[int, int], np.ndarray]


class SplitAssignment(NamedTuple):
    """Each row's merged patient, each split's rows, and the report's notes on duplicates."""

    patients: np.ndarray
    rows: dict[str, np.ndarray]
    excluded_counts: dict[str, int]
    notices: tuple[str, ...]


def find_duplicates(
    table: pd.DataFrame, pixels: np.ndarray, readable: np.ndarray, decode: SizedDecodeFn
) -> list[np.ndarray]:
    """Returns the rows of each group of images with identical pixels, in any file format.

    Args:
      table: The columns `id`, `file` and `patient`.
      pixels: uint8 [N, S, S, C], the rows' images at any size, used only to select candidates.
      readable: The rows to compare.
      decode: Maps (row, image size) to the decoded image.
    """
    means, tolerance = _compute_block_means(pixels)[readable], 1 + JPEG_TOLERANCE / pixels.shape[1]
    candidates = readable[_find_candidates(means, table["file"].iloc[readable], tolerance)]
    if not len(candidates):
        return []

    def compute_digest(index: int) -> np.ndarray:
        image = decode(int(candidates[index]), COMPARISON_SIZE)
        return np.frombuffer(hashlib.sha256(image.tobytes()).digest()[:16], np.uint8)

    # Each digest is cached as a 4 × 4 image, so that a second load decodes nothing.
    files, ids = (table[column].iloc[candidates] for column in ("file", "id"))
    keys = (ids + f"\0{pixels.shape[-1]}").tolist()
    digests = load_cached_images(files.tolist(), keys, compute_digest, 4, 1).pixels
    groups = pd.Series(candidates).groupby([row.tobytes() for row in digests], sort=False)
    patients = table["patient"].to_numpy(object)

    def is_blank_exposure(rows: np.ndarray) -> bool:
        """Tests for a failed exposure. These are identical, but do not link their patients."""
        image: np.ndarray = pixels[int(rows[0])]
        return len(set(patients.take(rows))) >= MIN_PATIENT_COUNT and not np.ptp(image)

    group_rows = (rows.to_numpy() for _, rows in groups if len(rows) > 1)
    return [rows for rows in group_rows if not is_blank_exposure(rows)]


def add_near_duplicates(
    duplicates: list[np.ndarray], table: pd.DataFrame, hashes: np.ndarray, decode: SizedDecodeFn
) -> list[np.ndarray]:
    """Extends the groups from `find_duplicates` with re-encoded and resized images.

    Args:
      duplicates: The rows of each group of identical images.
      table: The columns `id` and `file`.
      hashes: Each row's perceptual hash, used only to select candidates.
      decode: Maps (row, image size) to the decoded image.
    """
    hashes = hashes.copy()
    exact_pairs = [(rows[0], row) for rows in duplicates for row in rows[1:]]
    hashes[[row for _, row in exact_pairs]] = 0  # The first row represents its group.
    pairs = perceptual_hash.find_similar_pairs(hashes, MAX_CANDIDATE_DISTANCE)
    if not len(pairs):
        return duplicates
    pairs = np.array([*exact_pairs, *_verify_pairs(pairs, table, decode)], int).reshape(-1, 2)
    rows = np.unique(pairs)
    components = perceptual_hash.label_components(pairs, len(table))
    return [group.to_numpy() for _, group in pd.Series(rows).groupby(components[rows], sort=False)]


def _verify_pairs(
    pairs: np.ndarray, table: pd.DataFrame, decode: SizedDecodeFn
) -> list[np.ndarray]:
    """Returns the [P, 2] `pairs` of rows whose images match, independently of `data.image_size`."""
    rows, size = np.unique(pairs), perceptual_hash.MIN_SOURCE_SIZE

    def decode_gray(index: int) -> np.ndarray:
        image = Image.fromarray(decode(int(rows[index]), OVERSAMPLING * size).squeeze())
        return np.asarray(image.convert("L").reduce(OVERSAMPLING))

    files, ids = (table[column].iloc[rows] for column in ("file", "id"))
    keys = (ids + "\0near-duplicate").tolist()
    images = load_cached_images(files.tolist(), keys, decode_gray, size, 1).pixels

    def is_match(pair: np.ndarray) -> bool:
        pair_images = images[rows.searchsorted(pair)]
        thumbnails = np.stack(list(map(perceptual_hash.make_thumbnail, pair_images)))
        if np.ptp(thumbnails, axis=0).max() > MAX_LEVEL_DIFFERENCE:
            return False
        first, second = perceptual_hash.compute_contrast(thumbnails)
        norm_product = np.linalg.norm(first) * np.linalg.norm(second)
        return bool(first @ second > MIN_CONTRAST_SIMILARITY * norm_product)

    return list(filter(is_match, pairs))


def _compute_block_means(pixels: np.ndarray) -> np.ndarray:
    """Returns [N, 16] means over a 4 × 4 grid of blocks, estimated from a few pixel rows."""
    size = pixels.shape[1]
    rows = (2 * np.arange(SAMPLED_ROW_COUNT) + 1) * size // (2 * SAMPLED_ROW_COUNT)
    width = size - size % GRID_SIZE
    means = []
    for start in range(0, len(pixels), IMAGES_PER_CHUNK):
        sample = pixels[start : start + IMAGES_PER_CHUNK, rows, :width]
        bands = sample.reshape(len(sample), GRID_SIZE, SAMPLED_ROW_COUNT // GRID_SIZE, -1)
        blocks = bands.sum(axis=2, dtype=np.uint16).reshape(len(sample), GRID_SIZE**2, -1)
        sums = np.einsum("nbp->nb", blocks, dtype=np.uint32)  # Faster than `sum` on short rows.
        means.append(sums * (GRID_SIZE**2 / sample[0].size))
    return np.concatenate(means)


def _find_candidates(means: np.ndarray, files: pd.Series, tolerance: float) -> np.ndarray:
    """Flags images whose means equal another's, within `tolerance` if only one is a JPEG."""
    hashes = pd.util.hash_pandas_object(pd.DataFrame(means), index=False)
    is_candidate = hashes.duplicated(keep=False).to_numpy(copy=True)
    is_jpeg = files.str.lower().str.endswith(JPEG_SUFFIXES).to_numpy(bool)
    if is_jpeg.any() and not is_jpeg.all():
        from scipy.spatial import KDTree  # Slow to import, and only needed for mixed formats.

        for mask in is_jpeg, ~is_jpeg:
            tree = KDTree(means[~mask])
            distances, _ = tree.query(means[mask], p=np.inf, distance_upper_bound=tolerance)
            is_candidate[mask] |= np.isfinite(distances)
    return is_candidate


def resolve_duplicates(
    table: pd.DataFrame,
    targets: np.ndarray,
    rows: dict[str, np.ndarray],
    duplicates: list[np.ndarray],
    options: DataOptions,
    origin: str,
) -> SplitAssignment:
    """Merges patients who share an image, and re-splits if a merged patient spans two splits.

    Args:
      table: The columns `id` and `patient`, and `split` if the data has predefined splits.
      targets: The [N, L] labels to stratify by.
      rows: Each split's rows, assigned without regard to duplicates.
      duplicates: The rows of each group of duplicate images.
      options: The split settings; `options.copies` selects whether duplicates are dropped.
      origin: The file that error messages name.
    """
    if not duplicates:
        patients = table["patient"].to_numpy(object)
        return SplitAssignment(patients=patients, rows=rows, excluded_counts={}, notices=())
    patients = merge_linked_patients(table["patient"], duplicates)
    table = table.assign(patient=patients)
    split_indices = np.full(len(table), -1)
    for index, name in enumerate(SPLITS):
        split_indices[rows[name]] = index
    is_kept, excluded = split_indices >= 0, {}
    splits = get_predefined_splits(table, options)
    if splits is not None and options.copies == "group":
        _validate_disjoint_images(table, splits, duplicates, origin)
    if options.copies == "drop":
        # Each patient is kept in the last of their splits, so that the test split loses no patient.
        order = np.zeros(len(table)) if splits is None else splits.map(SPLITS.index).to_numpy()
        last_split = pd.Series(order).groupby(table["patient"]).transform("max").to_numpy()
        is_redundant, ids = np.zeros(len(table), bool), table["id"].to_numpy(object)
        for group in duplicates:
            is_redundant[sorted(group, key=lambda row: (-order[row], ids[row]))[1:]] = True
        is_leaked = is_kept & ~is_redundant & (order < last_split)
        is_kept &= ~is_redundant & ~is_leaked
        excluded = {
            "as copies": int(is_redundant.sum()),
            "of patients with a copy in another split": int(is_leaked.sum()),
        }
    kept_rows = np.flatnonzero(is_kept)
    is_spanning = pd.Series(split_indices[kept_rows]).groupby(patients[kept_rows]).nunique() > 1
    # All folds must compute the same partition, whichever of them a duplicate spans.
    if is_spanning.any() or excluded or options.folds:
        origin += ", with the patients who share an image counted as one"
        new_rows = assign_splits(table.iloc[kept_rows], targets[kept_rows], options, origin)
        rows = {name: kept_rows[split] for name, split in new_rows.items()}
    notices = (_format_notice(duplicates, targets, options),)
    return SplitAssignment(patients=patients, rows=rows, excluded_counts=excluded, notices=notices)


def count_duplicates(duplicates: list[np.ndarray]) -> int:
    """Returns the number of images that duplicate another."""
    return sum(len(rows) - 1 for rows in duplicates)


def merge_linked_patients(patients: pd.Series, duplicates: list[np.ndarray]) -> np.ndarray:
    """Maps each patient to the smallest id that a chain of duplicates links it to (union-find)."""
    codes, names = pd.factorize(patients, sort=True)
    parents = np.arange(len(names))

    def find_root(code: int) -> int:
        while parents[code] != code:
            parents[code] = parents[parents[code]]
            code = int(parents[code])
        return code

    for rows in duplicates:
        roots = [find_root(code) for code in codes[rows]]
        parents[roots] = min(roots)
    while (parents[parents] != parents).any():
        parents = parents[parents]
    return names.to_numpy(object)[parents[codes]]


def _validate_disjoint_images(
    table: pd.DataFrame, predefined: pd.Series, duplicates: list[np.ndarray], origin: str
) -> None:
    splits = predefined.to_numpy(object)
    if leaked := [rows for rows in duplicates if len(set(splits[rows])) > 1]:
        occurrences = table.iloc[leaked[0]].drop_duplicates("split")
        locations = " and ".join(f"{row.split} ({row.id})" for row in occurrences.itertuples())
        raise InputError(
            f"{origin}: the same image is in {locations}; {len(leaked):,} image(s) in all occur "
            "in two splits, which would inflate the scores. Set data.copies=drop to keep each "
            "image once, and its patient in the held-out split alone."
        )


def _format_notice(duplicates: list[np.ndarray], targets: np.ndarray, options: DataOptions) -> str:
    outcome = "are left out" if options.copies == "drop" else "stay in one split, as one patient"
    notice = f"Images that repeat another: {count_duplicates(duplicates):,}. Copies {outcome}."
    labels = np.nan_to_num(targets, nan=-1)
    if conflict_count := sum(bool((labels[rows] != labels[rows[0]]).any()) for rows in duplicates):
        notice += f" The copies of {conflict_count:,} image(s) differ in their labels."
    return notice
