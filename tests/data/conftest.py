"""Writes small data sets in each source's real layout. An image's gray level encodes its row."""

import gzip
import io
import types

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sevjax.data.dataset import load_dataset
from sevjax.data.options import DataOptions

ROW_COUNT = 40
CHEXPERT_HEADER = (
    "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Enlarged Cardiomediastinum,Cardiomegaly,"
    "Lung Opacity,Lung Lesion,Edema,Consolidation,Pneumonia,Atelectasis,Pneumothorax,"
    "Pleural Effusion,Pleural Other,Fracture,Support Devices"
)
CHEXPERT_LABELS = CHEXPERT_HEADER.split(",")[5:]
CHEXPERT_VALUES = np.random.default_rng(0).choice(["1.0", "0.0", "-1.0", ""], (ROW_COUNT, 14))
NIH_HEADER = (
    "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Sex,View Position,"
    "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y]"
)
NIH_FINDINGS = ["No Finding", "Mass|Nodule", "Pleural_Thickening", "Effusion|Infiltration"]


def make_image(row, color=False):
    level = 5 * row
    return Image.new("RGB", (24, 20), (level, 0, 200)) if color else Image.new("L", (24, 20), level)


def save_image(path, row, color=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(row, color).save(path)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = ("\n".join(lines) + "\n").encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def get_chexpert_path(row):
    prefix, projection = "train" if row < 32 else "valid", "lateral" if row % 8 == 7 else "frontal"
    return f"{prefix}/patient{row // 2 + 1:05d}/study1/view{row % 2 + 1}_{projection}.jpg"


def write_chexpert(root):
    lines = []
    for row in range(ROW_COUNT):
        path = get_chexpert_path(row)
        save_image(root / path, row)
        view = "Lateral," if "lateral" in path else "Frontal,AP"
        values = ",".join(CHEXPERT_VALUES[row])
        lines.append(f"CheXpert-v1.0-small/{path},Female,{30 + row},{view},{values}")
    write_lines(root / "train.csv", [CHEXPERT_HEADER, *lines[:32]])
    write_lines(root / "valid.csv", [CHEXPERT_HEADER, *lines[32:]])


def write_chestxray14(root):
    """Writes Kaggle's layout, with the 2020 version of the table."""
    names = [f"{row // 2 + 1:08d}_{row % 2:03d}.png" for row in range(ROW_COUNT)]
    lines = [NIH_HEADER]
    for row, name in enumerate(names):
        save_image(root / f"images_{row // 16 + 1:03d}" / "images" / name, row)
        findings = NIH_FINDINGS[row % 4]
        lines.append(f"{name},{findings},{row % 2},{row // 2 + 1},58,M,PA,2682,2749,0.143,0.143")
    write_lines(root / "Data_Entry_2017_v2020.csv", lines)
    write_lines(root / "train_val_list.txt", names[:32])
    write_lines(root / "test_list.txt", names[32:])
    boxes = ["Image Index,Finding Label,Bbox [x,y,w,h],,,", f"{names[3]},Infiltrate,256,512,128,64"]
    write_lines(root / "BBox_List_2017.csv", boxes)


def write_mimic_cxr(root):
    """Writes two images per study. The second is lateral in every fourth study."""
    order = np.argsort(CHEXPERT_LABELS)
    labels = ["subject_id,study_id," + ",".join(sorted(CHEXPERT_LABELS))]
    splits, views = ["dicom_id,study_id,subject_id,split"], ["dicom_id,subject_id,ViewPosition"]
    for row in range(ROW_COUNT):
        subject, study, name = 10000032 + row // 2, 50414267 + row // 2, f"02aa804e-{row:08x}"
        save_image(root / f"files/p10/p{subject}/s{study}/{name}.jpg", row)
        split = "train" if row < 24 else "validate" if row < 32 else "test"
        splits.append(f"{name},{study},{subject},{split}")
        views.append(f"{name},{subject},{'LATERAL' if row % 8 == 7 else 'PA'}")
        if row % 2 == 0 and row > 0:
            labels.append(f"{subject},{study}," + ",".join(CHEXPERT_VALUES[row][order]))
    for name, lines in (("chexpert", labels), ("split", splits), ("metadata", views)):
        write_lines(root / f"mimic-cxr-2.0.0-{name}.csv.gz", lines)


def make_constant_images(rows, size):
    return np.broadcast_to(np.uint8(5 * np.array(rows))[:, None, None], (len(rows), size, size))


def write_chestmnist(root, size=28):
    arrays = {}
    for prefix, rows in (
        ("train", range(24)),
        ("val", range(24, 32)),
        ("test", range(32, ROW_COUNT)),
    ):
        arrays[f"{prefix}_images"] = make_constant_images(rows, size)
        arrays[f"{prefix}_labels"] = np.uint8(CHEXPERT_VALUES[rows] == "1.0")
    np.savez_compressed(root / f"chestmnist{'' if size == 28 else f'_{size}'}.npz", **arrays)


def write_mnist(root):
    for prefix, rows in (("train", range(32)), ("t10k", range(32, ROW_COUNT))):
        for content, array in (
            ("images", make_constant_images(rows, 28)),
            ("labels", np.uint8(rows) % 10),
        ):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = root / f"{prefix}-{content}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))


def write_table(root):
    for row in range(ROW_COUNT):
        save_image(root / "scans" / f"{row}.png", row)
    rows = np.arange(ROW_COUNT)
    columns = {
        "Path": [f"scans/{row}.png" for row in rows],
        "Patient": [f"P{row // 2:02d}" for row in rows],
        "Split": np.where(rows < 32, "train", "test"),
        "Mass": rows % 2,
        "Nodule": (rows % 3 == 0).astype(int),
        "Effusion": (rows % 5 == 0).astype(int),
    }
    pd.DataFrame(columns).to_csv(root / "labels.csv", index=False)
    tree = ["label,parent", "Lesion,", "Mass,Lesion", "Nodule,Lesion", "Effusion,"]
    write_lines(root / "tree.csv", tree)


def write_folders(root):
    for row in range(ROW_COUNT):
        split = "train" if row < 24 else "val" if row < 32 else "test"
        save_image(root / split / ["melanoma", "naevus", "wart"][row % 3] / f"{row}.png", row, True)


def write_tfds_dataset(root, name, features, splits):
    import tensorflow_datasets as tfds

    directory = root / name / "1.0.0"
    directory.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(directory), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, 12, file_format="array_record")
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()


def encode_png(row, color=False):
    stream = io.BytesIO()
    make_image(row, color).convert("RGB").save(stream, "PNG")
    stream.seek(0)
    return stream


def write_tfds(root):
    from tensorflow_datasets import features

    examples = [{"image": encode_png(row, True), "label": row % 3} for row in range(ROW_COUNT)]
    feature_types = {"image": features.Image(), "label": features.ClassLabel(names=["a", "b", "c"])}
    withheld = [{"image": encode_png(0, True), "label": -1}]
    splits = {"train": examples[:32], "validation": examples[32:], "test": withheld}
    write_tfds_dataset(root, "lesions", feature_types, splits)


def write_tfds_chexpert(root):
    from tensorflow_datasets import features

    codes = {"-1.0": "uncertain", "1.0": "positive", "0.0": "negative", "": "unmentioned"}
    feature_types = {
        "name": features.Text(),
        "image": features.Image(),
        "label": features.Sequence(features.ClassLabel(names=list(codes.values()))),
        "image_view": features.ClassLabel(names=["frontal", "lateral"]),
    }
    examples = [
        {
            "name": f"CheXpert-v1.0-small/{get_chexpert_path(row)}",
            "image": encode_png(row),
            "label": [codes[value] for value in CHEXPERT_VALUES[row]],
            "image_view": "lateral" if row % 8 == 7 else "frontal",
        }
        for row in range(ROW_COUNT)
    ]
    write_tfds_dataset(
        root, "chexpert", feature_types, {"train": examples[:32], "validation": examples[32:]}
    )


@pytest.fixture
def write_source(tmp_path):
    """Returns a function that writes the source `name` to a new directory, and returns its path."""

    def write_files(name, **arguments):
        root = tmp_path / name
        root.mkdir(exist_ok=True)
        globals()[f"write_{name}"](root, **arguments)
        return root

    return write_files


@pytest.fixture
def load_source():
    def load_named_source(name, directory="", image_size=16, **options):
        return load_dataset(
            DataOptions(name=name, dir=str(directory), image_size=image_size, **options)
        )

    return load_named_source


@pytest.fixture
def source_contents():
    """Provides `rows(split)`, decoded from the pixels, and CheXpert's `targets` by row."""
    targets = np.where(CHEXPERT_VALUES == "", "0", CHEXPERT_VALUES).astype(np.float32)

    def decode_rows(split):
        return np.rint(split.get_images(slice(None))[:, 8, 8, 0] / 5).astype(int)

    return types.SimpleNamespace(
        rows=decode_rows, targets=targets, labels=CHEXPERT_LABELS, save=save_image
    )


@pytest.fixture
def replace_text():
    def replace_first(path, old, new):
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new, 1))

    return replace_first
