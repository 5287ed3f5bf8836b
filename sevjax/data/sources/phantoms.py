"""Generates synthetic chest X-ray phantoms, for a demonstration without data.

Findings are sampled from the `chestxray14` hierarchy: first a branch, then findings within it. The
labels have irreducible noise: a faint sign is labeled positive only half of the time, a few
findings are invisible, and the largest nodules are as large as the smallest masses.
"""

import numpy as np
import pandas as pd

from sevjax.data.options import DataOptions
from sevjax.data.records import Records
from sevjax.errors import InputError

BRANCHES = (
    ("Atelectasis", "Consolidation", "Edema"),
    ("Mass", "Nodule"),
    ("Effusion", "Pneumothorax"),
    ("Emphysema", "Fibrosis"),
    ("Cardiomegaly",),
)
LABELS = tuple(label for branch in BRANCHES for label in branch)
NOTICE = (
    "These images are synthetic phantoms, so the metrics say nothing about patients. "
    "To train on real X-rays, add --config.data.dir=DIR."
)
IMAGE_COUNT, PATIENT_COUNT = 4000, 3000
BRANCH_RATE, SECOND_FINDING_RATE = 0.3, 0.15
FAINT_RATE, INVISIBLE_RATE = 0.25, 0.06
PIXELS_PER_CHUNK = 2**17

type _Radius = np.ndarray | float


def read(options: DataOptions) -> Records:
    if options.dir:
        raise InputError(
            f"data.dir is {options.dir}, but data.name=phantoms generates its images. "
            "Set data.name to the source that matches that directory."
        )
    rng = np.random.default_rng(0)
    patients = np.sort(np.arange(IMAGE_COUNT) % PATIENT_COUNT)
    targets, strengths = _sample_findings(rng)
    anatomy = rng.uniform(-1, 1, (PATIENT_COUNT, 4))[patients].astype(np.float32)
    latents = rng.uniform(-1, 1, (IMAGE_COUNT, 3 + 3 * len(LABELS))).astype(np.float32)

    def render_rows(rows: np.ndarray) -> np.ndarray:
        size = options.image_size
        images = np.empty((len(rows), size, size, 1), np.uint8)
        step = max(1, PIXELS_PER_CHUNK // size**2)
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            density = _render_batch(anatomy[chunk], latents[chunk], strengths[chunk], size)
            noise = np.random.default_rng(chunk).standard_normal(density.shape, np.float32)
            density += 0.02 * noise
            images[start : start + step, ..., 0] = 255 * density.clip(0, 1)
        return images

    table = {
        "id": [f"phantom_{row:04d}" for row in range(IMAGE_COUNT)],
        "patient": [f"{patient:04d}" for patient in patients],
        "sex": rng.choice(["F", "M"], PATIENT_COUNT)[patients],
        "age": rng.integers(20, 90, PATIENT_COUNT)[patients].astype(float),
    }
    return Records(
        origin="phantoms",
        table=pd.DataFrame(table),
        labels=LABELS,
        targets=targets,
        multi_label=True,
        channels=1,
        hierarchy="chestxray14",
        notices=(NOTICE,),
        render=render_rows,
    )


def _sample_findings(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets and each finding's visual strength, both float32 [N, L]."""
    branches = []
    for branch in BRANCHES:
        findings = rng.random((IMAGE_COUNT, len(branch))) < SECOND_FINDING_RATE
        findings[np.arange(IMAGE_COUNT), rng.integers(len(branch), size=IMAGE_COUNT)] = True
        branches.append(findings & (rng.random((IMAGE_COUNT, 1)) < BRANCH_RATE))
    is_present = np.concatenate(branches, axis=1)
    is_faint = is_present & (rng.random(is_present.shape) < FAINT_RATE)
    weak, strong = rng.uniform(0.1, 0.5, is_present.shape), rng.uniform(0.75, 1, is_present.shape)
    strengths = is_present * np.where(is_faint, weak, strong)
    strengths *= rng.random(is_present.shape) >= INVISIBLE_RATE
    targets = is_present & ~(is_faint & (rng.random(is_present.shape) < 0.5))
    return targets.astype(np.float32), strengths.astype(np.float32)


def _render_batch(
    anatomy: np.ndarray, latents: np.ndarray, strengths: np.ndarray, size: int
) -> np.ndarray:
    """Renders a batch as densities [B, size, size]. x and y run from -1 to 1, with y downward.

    Args:
      anatomy: [B, 4] in [-1, 1], constant for a patient.
      latents: [B, 3 + 3 L] in [-1, 1]: the image's shift and exposure, and each finding's position.
      strengths: [B, L], each finding's visual strength.
      size: The height and width in pixels.
    """
    body_width, lung_length, heart_width, rib_phase = anatomy.T[..., None, None]
    shift_x, shift_y, exposure, *positions = latents.T[..., None, None]
    strength = dict(zip(LABELS, strengths.T[..., None, None], strict=True))
    axis = (np.arange(size, dtype=np.float32) + 0.5) * 2 / size - 1
    x = (axis[None, None, :] + 0.04 * shift_x) * (1 + 0.05 * body_width)
    y = axis[None, :, None] + 0.04 * shift_y

    def get_position(label: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns x, oriented toward the finding's side, and two latents in [-1, 1]."""
        side, first, second = positions[3 * LABELS.index(label) :][:3]
        return x * np.sign(side), first, second

    abs_x, inflation = np.abs(x), strength["Emphysema"]
    lung_base = 0.48 + 0.05 * lung_length + 0.25 * inflation
    diaphragm = lung_base + (1 - inflation) * 1.3 * (abs_x - 0.36) ** 2
    lungs = _soft_ellipse(abs_x - 0.43, y - 0.2, 0.35, 1.0) * _soft_step(diaphragm - y)
    enlargement = strength["Cardiomegaly"]
    heart_radius = 0.25 + 0.03 * heart_width + 0.25 * enlargement
    heart = _soft_ellipse(x - 0.08, y - 0.3, heart_radius, 0.26 + 0.1 * enlargement)

    air = 0.42 + 0.13 * inflation - 0.1 * _gaussian_blob(abs_x - 0.2, y, 0.14, 0.25)
    air -= 0.07 * np.cos(24 * (y - 0.7 * (abs_x - 0.3) ** 2) + 3 * rib_phase).clip(0)
    air -= strength["Edema"] * (0.36 * _gaussian_blob(abs_x - 0.28, y + 0.05, 0.24, 0.36))
    side_x, a, b = get_position("Fibrosis")
    air -= strength["Fibrosis"] * (0.16 * np.cos(32 * side_x + 3 * a) * np.cos(32 * y + 3 * b))
    side_x, a, _ = get_position("Pneumothorax")
    pleural_air = 0.34 * _soft_step(side_x) * _soft_step(0.8 * side_x - y - 0.68 + 0.08 * a)
    air += strength["Pneumothorax"] * pleural_air
    side_x, a, b = get_position("Atelectasis")
    band = 0.55 * _gaussian_blob(side_x - 0.48, y - 0.05 - 0.2 * a - 0.15 * b * side_x, 0.3, 0.045)
    side_x, a, _ = get_position("Consolidation")
    patch = 0.5 * _gaussian_blob(side_x - 0.52, y + 0.1 - 0.2 * a, 0.24, 0.26)
    opacities = strength["Atelectasis"] * band + strength["Consolidation"] * patch
    for label, mean_radius in (("Mass", 0.135), ("Nodule", 0.075)):
        side_x, a, b = get_position(label)
        radius = mean_radius * (1 + 0.3 * a)
        lesion = _soft_ellipse(side_x - 0.47 - 0.08 * a * b, y + 0.15 - 0.3 * b, radius, radius)
        opacities += 0.6 * strength[label] * lesion
    side_x, a, _ = get_position("Effusion")
    meniscus = _soft_step(y - lung_base + 0.28 + 0.06 * a + 0.25 * side_x**2)
    fluid = strength["Effusion"] * (_soft_step(side_x) * meniscus)

    body = 0.62 * _soft_ellipse(x, y - 0.4, 0.98, 1.5) + 0.12 * _gaussian_blob(x, 0 * y, 0.08, 1)
    chest = body - lungs * (air * (1 - heart) - opacities) + 0.08 * heart
    return (chest + lungs * fluid * (0.88 - chest)) * (1 + 0.06 * exposure) + 0.04


def _soft_step(distance: np.ndarray) -> np.ndarray:
    """Returns 0 for negative and 1 for positive `distance`, with a narrow linear transition."""
    return (0.5 + 20 * distance).clip(0, 1)


def _soft_ellipse(x: np.ndarray, y: np.ndarray, radius_x: _Radius, radius_y: _Radius) -> np.ndarray:
    return _soft_step((1 - (x / radius_x) ** 2 - (y / radius_y) ** 2) * (radius_x / 2))


def _gaussian_blob(x: np.ndarray, y: np.ndarray, width: float, height: float) -> np.ndarray:
    return np.exp(-((x / width) ** 2).clip(0, 30)) * np.exp(-((y / height) ** 2).clip(0, 30))
