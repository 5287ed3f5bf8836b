"""Defines the `data.*` settings. This module imports nothing slow."""

import dataclasses

from sevjax.errors import InputError, validate_choice
from sevjax.files.names import VOTE_RULES, validate_regex

SOURCES = (
    "chestxray14",
    "chexpert",
    "mimic_cxr",
    "chestmnist",
    "mnist",
    "table",
    "folders",
    "tfds",
    "phantoms",
    "features",
    "ecg_phantoms",
)
# Sources whose examples are feature vectors instead of images.
FEATURE_SOURCES = ("features", "ecg_phantoms")
SPLIT_PROTOCOLS = ("official", "random", "paper", "expert")
# The splits that `sevjax evaluate` accepts, and the settings that it takes from the run.
ALL_SPLITS = "all"
EVALUATION_SPLITS = (ALL_SPLITS, "train", "validation", "test")
RUN_DEFINED_OPTIONS = ("image_size", "channels", "hierarchy")
# Sources with an additional test table that radiologists labeled.
EXPERT_SOURCES = ("chexpert", "mimic_cxr")
UNCERTAIN_POLICIES = ("ignore", "zeros", "ones", "smoothed")
BLANK_MEANINGS = ("negative", "unknown")
VIEWS = ("frontal", "all")
DUPLICATE_POLICIES = ("group", "drop")
MISSING_PATIENT_POLICIES = ("refuse", "drop", "separate")
# Sources of the user's own data. The others have a fixed location for patient ids.
CUSTOM_SOURCES = ("table", "folders", "features")
MAX_FOLDS = 100
MAX_IMAGE_SIZE = 2048
# The (validation, test) fractions of each paper. Srivastava & Mishra hold out 25,001 of CheXpert's
# 191,027 frontal training rows and define no validation split.
PAPER_FRACTIONS = {"chexpert": (None, 25_001 / 191_027), "chestxray14": (0.06, 0.005)}


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """Specifies which data to read, and how to split and decode it.

    Attributes:
      name: The source, one of `SOURCES`.
      dir: The data directory; for `table` and `features`, optionally the file itself.
      image_size: The height and width in pixels to which images are resized.
      channels: 1 for grayscale, 3 for color, 0 to infer it from the data.
      hierarchy: A bundled hierarchy's name or a `label,parent` file; "" is the source's default.
      split: "official" keeps the predefined splits and samples any that are missing. "random"
        ignores them. "paper" is the published protocol for `chexpert` or `chestxray14`. "expert" is
        "official", but tests on the radiologists' labels for `chexpert` or `mimic_cxr`.
      split_seed: The seed for sampling held-out patients, independent of the training seed.
      validation_fraction: The fraction of the training examples held out for validation; under
        split="random", the fraction of all examples.
      test_fraction: The fraction of all examples held out if the test split is sampled.
      uncertain: How an uncertain label (-1) is treated, one of `UNCERTAIN_POLICIES`.
      blank: The meaning of an empty label value, one of `BLANK_MEANINGS`. "" is negative in
        CheXpert, MIMIC and a `table` column without zeros; a column with zeros requires a setting.
      votes: How a `table` combines several annotators' labels, one of `VOTE_RULES`.
      views: "frontal" excludes lateral X-rays if the source identifies them; "all" keeps them.
      labels: The labels to train on (for `table`, its label columns), separated by commas, or by
        `|` if they contain commas; "" is all.
      max_images: The maximum number of examples per split, for quick trials; 0 keeps all.
      skip_bad_images: Whether missing and unreadable images are excluded and counted, or an error.
      patient_column: The table column, or else the DICOM tag, that holds the patient id; "none" if
        there is none, and "" to search for the known aliases.
      patient_pattern: A regular expression whose groups are the patient id. It is applied to
        `patient_column` if that is set, or else to file names or, if it matches none, to paths.
      missing_patients: How to treat examples without a patient id when others have one: "refuse",
        "drop", or "separate", which counts each as a distinct patient.
      copies: "group" keeps duplicate images in one split; "drop" keeps only one of them.
      folds: The number of cross-validation folds, which override predefined splits; 0 for none.
      fold: The 1-based index of the fold that is the test split.
    """

    name: str = "chestxray14"
    dir: str = ""
    image_size: int = 224
    channels: int = 0
    hierarchy: str = ""
    split: str = "official"
    split_seed: int = 0
    validation_fraction: float = 0.1
    test_fraction: float = 0.2
    uncertain: str = "ignore"
    blank: str = ""
    votes: str = "majority"
    views: str = "frontal"
    labels: str = ""
    max_images: int = 0
    skip_bad_images: bool = False
    patient_column: str = ""
    patient_pattern: str = ""
    missing_patients: str = "refuse"
    copies: str = "group"
    folds: int = 0
    fold: int = 1

    def __post_init__(self) -> None:
        validate_choice("data.name", self.name, SOURCES)
        validate_choice("data.split", self.split, SPLIT_PROTOCOLS)
        validate_choice("data.uncertain", self.uncertain, UNCERTAIN_POLICIES)
        validate_choice("data.blank", self.blank or "negative", BLANK_MEANINGS)
        validate_choice("data.votes", self.votes, VOTE_RULES)
        validate_choice("data.views", self.views, VIEWS)
        validate_choice("data.missing_patients", self.missing_patients, MISSING_PATIENT_POLICIES)
        validate_choice("data.copies", self.copies, DUPLICATE_POLICIES)
        for key, is_valid, expected in (
            ("image_size", 8 <= self.image_size <= MAX_IMAGE_SIZE, f"8 to {MAX_IMAGE_SIZE}"),
            ("channels", self.channels in (0, 1, 3), "1 (gray), 3 (color) or 0 (inferred)"),
            ("split_seed", self.split_seed >= 0, "0 or more"),
            ("validation_fraction", 0 < self.validation_fraction < 1, "a value between 0 and 1"),
            ("test_fraction", 0 < self.test_fraction < 1, "a value between 0 and 1"),
            ("max_images", self.max_images >= 0, "a count, or 0 for all"),
            ("folds", self.folds == 0 or 2 <= self.folds <= MAX_FOLDS, f"2 to {MAX_FOLDS}, or 0"),
            ("fold", 1 <= self.fold <= max(self.folds, 1), "a number from 1 to data.folds"),
        ):
            if not is_valid:
                raise InputError(f"data.{key} is {getattr(self, key)!r}; give {expected}.")
        if (self.patient_column or self.patient_pattern) and self.name not in CUSTOM_SOURCES:
            raise InputError(
                "data.patient_column and data.patient_pattern are for data.name=table, folders "
                f"or features. Leave them unset for {self.name}."
            )
        validate_regex("data.patient_pattern", self.patient_pattern)
        if self.has_features and self.channels:
            raise InputError("data.channels is for images; give 0 for features.")
        if self.folds and self.split == "paper":
            raise InputError("data.split=paper fixes the test split, so it cannot have data.folds.")
        if self.folds and self.name == "chestmnist":
            raise InputError("ChestMNIST has no patient ids, so data.folds would leak patients.")
        if self.split == "paper" and self.name not in PAPER_FRACTIONS:
            raise InputError(
                f"data.split=paper is for {' and '.join(PAPER_FRACTIONS)}, not {self.name}. Use "
                "data.split=random with data.validation_fraction and data.test_fraction."
            )
        if self.split == "expert" and (self.folds or self.name not in EXPERT_SOURCES):
            raise InputError(
                f"data.split=expert is for {' and '.join(EXPERT_SOURCES)}, without data.folds."
            )
        if self.split == "random" and self.validation_fraction + self.test_fraction >= 1:
            raise InputError(
                "data.validation_fraction and data.test_fraction leave nothing to train on; "
                "make them sum to less than 1."
            )

    @property
    def has_features(self) -> bool:
        return self.name in FEATURE_SOURCES


class LegacyOptions(DataOptions):
    """Options that reproduce the splits of a run that version 0.2 or earlier started.

    Those versions accepted grouped names, near-duplicates and spreadsheet errors as patient ids.
    """


class ScoringOptions(DataOptions):
    """Options for data that is only evaluated, and so needs no training split."""
