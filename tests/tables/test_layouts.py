"""Each layout of public datasets is read like the wide reference, or rejected with its cause."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn.metrics import roc_auc_score

import sevjax
from sevjax.core.metrics import auroc
from sevjax.errors import InputError
from sevjax.tables.examples import read_examples, read_predictions
from sevjax.tables.table import ReadOptions

ROW_COUNT = 60
IDS = [f"ID_{row:03x}" for row in range(ROW_COUNT)]
LABELS = ["Mass", "Edema", "Pleural Effusion"]
_RNG = np.random.default_rng(0)
PROBABILITIES = _RNG.beta(0.8, 1.2, (ROW_COUNT, 3)).round(4)
TARGETS = (_RNG.random(PROBABILITIES.shape) < PROBABILITIES).astype(int)
LABEL_LISTS = [
    [label for label, is_positive in zip(LABELS, row, strict=True) if is_positive]
    for row in TARGETS
]


def make_table(**columns):
    return pd.DataFrame({"id": IDS} | columns)


def make_wide(values, labels=LABELS):
    return make_table(**dict(zip(labels, values.T, strict=True)))


def make_long(values, name):
    return make_wide(values).melt("id", var_name="finding", value_name=name)


def make_compound_ids(values):
    rows = make_long(values, "Label")
    return pd.DataFrame({"ID": rows["id"] + "_" + rows["finding"], "Label": rows["Label"]})


def make_boxes():
    rows = [
        (index, name, 10 * index + box)
        for index in range(ROW_COUNT)
        for name in LABEL_LISTS[index]
        for box in (0, 1)
    ]
    rows += [(index, "No finding", "") for index in range(ROW_COUNT) if not LABEL_LISTS[index]]
    return pd.DataFrame(
        [(IDS[index], name, offset, offset) for index, name, offset in rows],
        columns=["id", "class_name", "x", "y"],
    )


@pytest.fixture
def read_csv_pair(tmp_path):
    def read_files(predictions, truth, hierarchy=None, **options):
        paths = tmp_path / "predictions.csv", tmp_path / "truth.csv"
        for path, content in zip(paths, (predictions, truth), strict=True):
            path.write_text(content if isinstance(content, str) else content.to_csv(index=False))
        return read_examples(*paths, hierarchy, ReadOptions(**options))

    return read_files


def assert_matches_reference(examples):
    rows = [IDS.index(name) for name in examples.ids]
    columns = [LABELS.index(label) for label in examples.hierarchy.labels]
    assert (len(rows), len(columns), examples.multi_label) == (ROW_COUNT, 3, True)
    np.testing.assert_array_equal(examples.probabilities, PROBABILITIES[rows][:, columns])
    np.testing.assert_array_equal(examples.truth, TARGETS[rows][:, columns])


UNNAMED_COLUMNS = make_wide(
    np.c_[
        PROBABILITIES[:, :1],
        PROBABILITIES,
        PROBABILITIES[:, 1:2],
        PROBABILITIES,
        PROBABILITIES[:, 2:],
    ],
    list("abcdefghi"),
).set_axis(["id", LABELS[0], "", "", "", LABELS[1], "", "", "", LABELS[2]], axis=1)
LAYOUTS = {
    "python lists": (make_wide(PROBABILITIES), make_table(Labels=list(map(repr, LABEL_LISTS)))),
    "numpy lists": (
        make_wide(PROBABILITIES),
        make_table(Labels=[str(np.array(names)) for names in LABEL_LISTS]),
    ),
    "json lists": (
        make_wide(PROBABILITIES),
        make_table(Labels=[repr(names).replace("'", '"') for names in LABEL_LISTS]),
    ),
    "bare lists": (
        make_wide(PROBABILITIES),
        make_table(seen=[f"[{', '.join(names)}]" for names in LABEL_LISTS]),
    ),
    "commas": (
        make_wide(PROBABILITIES),
        make_table(label=[", ".join(names) or "Normal" for names in LABEL_LISTS]),
    ),
    "semicolons": (
        make_wide(PROBABILITIES),
        make_table(label=[";".join(names) or "none" for names in LABEL_LISTS]),
    ),
    "unnamed columns": (UNNAMED_COLUMNS, make_wide(TARGETS)),
    "empty columns": (
        make_wide(PROBABILITIES).assign(Hernia="", notes=""),
        make_wide(TARGETS).assign(label=""),
    ),
    "long predictions": (
        make_long(PROBABILITIES, "probability").sample(frac=1, random_state=0),
        make_wide(TARGETS),
    ),
    "long truth": (make_wide(PROBABILITIES), make_long(TARGETS, "present")),
    "long words": (
        make_wide(PROBABILITIES),
        make_long(np.where(TARGETS, "present", "absent"), "status"),
    ),
    "other ids": [
        frame.rename(columns={"id": "scan"})
        for frame in (make_long(PROBABILITIES, "p"), make_long(TARGETS, "y"))
    ],
    "suffixes": (
        make_wide(PROBABILITIES, [f"{label}_pred" for label in LABELS]),
        make_wide(TARGETS),
    ),
    "both long": (make_long(PROBABILITIES, "out"), make_long(TARGETS, "label")),
    "one long file": [make_long(PROBABILITIES, "score").assign(truth=make_long(TARGETS, "y")["y"])]
    * 2,
    "one row per finding": (
        make_wide(PROBABILITIES),
        make_boxes().drop(columns=["x", "y"]).drop_duplicates(),
    ),
    "one row per box": (make_wide(PROBABILITIES), make_boxes()),
    "compound ids": (make_compound_ids(PROBABILITIES), make_compound_ids(TARGETS)),
    "compound ids, wide truth": (
        make_compound_ids(PROBABILITIES).assign(Usage="Public"),
        make_wide(TARGETS),
    ),
    "compound ids, repeated rows": (
        make_wide(PROBABILITIES),
        pd.concat([make_compound_ids(TARGETS), make_compound_ids(TARGETS)[:2]]),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_matches_wide_reference(layout, read_csv_pair):
    assert_matches_reference(read_csv_pair(*LAYOUTS[layout]))


def test_lists_and_unnamed_columns_are_read_from_all_containers(tmp_path):
    assert_matches_reference(
        read_examples(UNNAMED_COLUMNS, make_table(labels=LABEL_LISTS), None, ReadOptions())
    )
    padded = ReadOptions([*LABELS, "", ""])
    assert_matches_reference(
        read_examples(np.c_[PROBABILITIES, PROBABILITIES[:, :2]], make_wide(TARGETS), None, padded)
    )
    assert_matches_reference(
        read_examples(make_wide(PROBABILITIES), LABEL_LISTS, None, ReadOptions())
    )
    make_table(labels=LABEL_LISTS).to_parquet(tmp_path / "truth.parquet")
    make_wide(PROBABILITIES).to_excel(tmp_path / "p.xlsx", startrow=2, index=False)
    assert_matches_reference(
        read_examples(tmp_path / "p.xlsx", tmp_path / "truth.parquet", None, ReadOptions())
    )


@pytest.mark.parametrize(
    "predictions",
    [
        make_wide(PROBABILITIES),
        make_long(PROBABILITIES, "p"),
        make_compound_ids(PROBABILITIES),
        UNNAMED_COLUMNS,
        PROBABILITIES[:, ::-1],
    ],
)
def test_predictions_are_read_without_truth(predictions):
    tree = sevjax.load_hierarchy(None, LABELS[::-1])
    examples = read_predictions(predictions, tree, ReadOptions(task="multi-label"))
    np.testing.assert_array_equal(examples.probabilities, PROBABILITIES[:, ::-1])
    assert (examples.truth == -1).all()


def test_ids_with_image_suffixes_are_not_split(read_csv_pair):
    def make_table_pair(suffixes):
        ids = [f"{row // 2}_{suffixes[row % 2]}" for row in range(ROW_COUNT)]
        return make_table(id=ids, probability=PROBABILITIES[:, 0]), make_table(
            id=ids, Target=TARGETS[:, 0]
        )

    assert read_csv_pair(*make_table_pair(["left", "right"])).truth.shape == (ROW_COUNT, 1)
    with pytest.raises(InputError, match="--split-ids"):
        read_csv_pair(*make_table_pair("ab"))
    assert read_csv_pair(*make_table_pair("ab"), split_ids=False).truth.shape == (ROW_COUNT, 1)
    assert read_csv_pair(*make_table_pair("ab"), split_ids=True).truth.shape == (ROW_COUNT // 2, 2)


def test_normal_column_matches_no_finding_column(read_csv_pair):
    examples = read_csv_pair(
        make_wide(PROBABILITIES).assign(prob_Normal=0.5),
        make_wide(TARGETS).assign(no_finding=TARGETS.sum(axis=1) == 0),
    )
    np.testing.assert_array_equal(examples.truth, np.c_[TARGETS, TARGETS.sum(axis=1) == 0])


def test_na_is_unknown_and_normal_is_no_finding(read_csv_pair):
    values = ["NA"] + ["|".join(names) or "Normal" for names in LABEL_LISTS[1:]]
    examples = read_csv_pair(
        make_wide(PROBABILITIES).assign(**{"No Finding": 0.5}), make_table(labels=values)
    )
    assert examples.truth[0].tolist() == [-1] * 4
    np.testing.assert_array_equal(examples.truth[1:], np.c_[TARGETS, TARGETS.sum(axis=1) == 0][1:])


@pytest.mark.parametrize("votes", ["majority", "any", "all"])
@pytest.mark.parametrize("layout", ["binary", "names", "long"])
def test_reader_votes_are_aggregated(layout, votes, read_csv_pair):
    reader_labels = np.random.default_rng(1).integers(2, size=(4, ROW_COUNT, 3))
    positive_votes = reader_labels.sum(axis=0)
    expected = {
        "majority": np.where(positive_votes == 2, -1, positive_votes > 2),
        "any": positive_votes > 0,
        "all": positive_votes == 4,
    }
    truth = pd.concat(
        make_wide(targets).assign(rad_id=f"R{index}") for index, targets in enumerate(reader_labels)
    )
    if layout != "binary":
        truth = truth.melt(["id", "rad_id"], var_name="class_name")
    if layout == "names":
        truth = truth.assign(class_name=truth["class_name"].where(truth.pop("value") == 1, "none"))
    examples = read_csv_pair(make_wide(PROBABILITIES), truth, votes=votes)
    np.testing.assert_array_equal(examples.truth, expected[votes])
    assert "/" not in " ".join(examples.notes)
    assert f"disagree on {(positive_votes % 4 > 0).any(axis=1).sum()} images" in " ".join(
        examples.notes
    )


def test_class_without_majority_is_unknown(read_csv_pair):
    truth = "id,grader,isup\na,1,0\na,2,0\na,3,2\nb,1,0\nb,2,1\nb,3,2\n"
    examples = read_csv_pair("id,0,1,2\na,.5,.3,.2\nb,.1,.3,.6\n", truth)
    assert examples.truth.tolist() == [[1, 0, 0], [-1, -1, -1]] and not examples.multi_label


def make_list_truth(value, replace=("", "")):
    values = ["|".join(names).replace(*replace) or "No Finding" for names in LABEL_LISTS]
    return make_table(labels=[value, *values[1:]])


@pytest.mark.parametrize("subset", [False, True])
@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (make_list_truth("mass@edema"), "line 2.*'mass@edema'.*may be several labels"),
        (make_list_truth("Mass Edema"), "may be several labels"),
        (make_list_truth("Effusion"), "Did you mean 'Pleural Effusion'"),
        (make_list_truth("Oedema"), "Did you mean 'Edema'"),
        (make_list_truth("Mass", ("Mass", "Tumor")).iloc[1:], "'Mass' has no positive"),
        (make_list_truth("[0, 1, 0]"), "row of binary labels"),
    ],
)
def test_names_resembling_labels_are_rejected(truth, message, subset, read_csv_pair):
    with pytest.raises(InputError, match=message) as error:
        read_csv_pair(
            make_wide(PROBABILITIES)[make_wide(PROBABILITIES)["id"].isin(truth["id"])],
            truth,
            subset=subset,
        )
    assert "--subset" not in str(error.value)


def test_subset_excludes_and_counts_unpredicted_findings(read_csv_pair):
    truth = make_table(
        labels=[
            "|".join([*names, "Hernia"] if index < 7 else names)
            for index, names in enumerate(LABEL_LISTS)
        ]
    )
    with pytest.raises(InputError, match=r"Hernia \(7\).*--subset"):
        read_csv_pair(make_wide(PROBABILITIES), truth, blank="negative")
    examples = read_csv_pair(make_wide(PROBABILITIES), truth, blank="negative", subset=True)
    assert_matches_reference(examples)
    assert "Hernia (7)" in examples.notes[0]


def test_rename_maps_class_names_and_columns(read_csv_pair):
    first = "|".join([*LABEL_LISTS[0], "Pericardial Effusion"])
    rename = {"effusion": "Pleural Effusion", "Pericardial Effusion": ""}
    assert_matches_reference(
        read_csv_pair(
            make_wide(PROBABILITIES), make_list_truth(first, ("Pleural ", "")), rename=rename
        )
    )
    assert_matches_reference(
        read_csv_pair(
            make_wide(PROBABILITIES),
            make_wide(TARGETS, ["Mass", "Edema", "Effusion"]),
            rename=rename,
        )
    )


def spell_targets(negative, positive):
    return np.where(TARGETS[:, 0], positive, negative)


SCORES, COMPLEMENTS = PROBABILITIES[:, 0], (1 - PROBABILITIES[:, 0]).round(4)
BINARY_CASES = [
    (make_table(probability=SCORES), make_table(Target=TARGETS[:, 0]), {}),
    (make_table(prediction=SCORES), make_table(Pneumonia=spell_targets("FALSE", "TRUE")), {}),
    (make_table(Pneumonia=SCORES), make_table(label=spell_targets("negative", "positive")), {}),
    (make_table(Target=SCORES), make_table(Target=TARGETS[:, 0]), {}),
    (make_table(prob_1=SCORES), make_table(y=TARGETS[:, 0] * 1.0), {}),
    (make_table(pred=SCORES.round(), score=SCORES), make_table(label=TARGETS[:, 0], age=50), {}),
    [make_table(y_true=TARGETS[:, 0], y_score=SCORES)] * 2 + [{}],
    (make_table(logit=logit(SCORES)), make_table(label=TARGETS[:, 0]), {"logits": True}),
    (
        make_table(probability=SCORES),
        make_table(diagnosis=spell_targets("benign", "malignant")),
        {},
    ),
    (make_table(probability=SCORES), make_table(label=spell_targets("NORMAL", "PNEUMONIA")), {}),
    (make_table(prob_dog=SCORES), make_table(label=spell_targets("cat", "dog")), {}),
    (make_table(melanoma=SCORES), make_table(label=spell_targets("non-melanoma", "melanoma")), {}),
    (
        make_table(p=SCORES),
        make_table(animal=spell_targets("cat", "dog")),
        {"labels": ["dog"]},
    ),
    (
        make_table(prob_0=COMPLEMENTS, prob_1=SCORES),
        make_table(label=spell_targets("false", "true")),
        {},
    ),
    (make_table(prob_A=COMPLEMENTS, prob_B=SCORES), make_table(label=spell_targets("A", "B")), {}),
    (make_table(p0=COMPLEMENTS, p1=SCORES), make_table(Pneumonia=TARGETS[:, 0]), {}),
    (make_table(benign=COMPLEMENTS, malignant=SCORES), make_table(target=TARGETS[:, 0]), {}),
    (make_table(normal=COMPLEMENTS, pneumonia=SCORES), make_table(pneumonia=TARGETS[:, 0]), {}),
    (make_table(cat=COMPLEMENTS, dog=SCORES), make_table(label=spell_targets("cat", "dog")), {}),
    (
        make_table(
            normal=np.log(COMPLEMENTS) + PROBABILITIES[:, 1],
            pneumonia=np.log(SCORES) + PROBABILITIES[:, 1],
        ),
        make_table(pneumonia=TARGETS[:, 0]),
        {"logits": True, "task": "single-label"},
    ),
    (
        make_table(PredictionScore=SCORES).rename(columns={"id": "patientId"}),
        pd.concat(
            [
                make_table(x=index, y=index, Target=TARGETS[:, 0])[TARGETS[:, 0] >= index]
                for index in (0, 1)
            ]
        ).rename(columns={"id": "patientId"}),
        {},
    ),
]


@pytest.mark.parametrize(("predictions", "truth", "options"), BINARY_CASES)
def test_binary_table_layouts_are_equivalent(predictions, truth, options, read_csv_pair):
    examples = read_csv_pair(predictions, truth, **options)
    np.testing.assert_allclose(examples.probabilities[:, -1], SCORES)
    np.testing.assert_array_equal(examples.truth[:, -1], TARGETS[:, 0])


@pytest.mark.parametrize(
    "truth", [TARGETS[:, 0], TARGETS[:, 0] > 0, spell_targets("benign", "malignant")]
)
@pytest.mark.parametrize("scores", [SCORES, np.c_[COMPLEMENTS, SCORES]])
def test_binary_array_layouts_are_equivalent(scores, truth):
    labels = ["benign", "malignant"] if scores.ndim == 2 and truth.dtype.kind == "U" else None
    examples = read_examples(scores, truth, None, ReadOptions(labels))
    assert auroc(examples.probabilities, examples.truth) == pytest.approx(
        roc_auc_score(TARGETS[:, 0], SCORES)
    )
    np.testing.assert_array_equal(examples.truth[:, -1], TARGETS[:, 0])


@pytest.mark.parametrize(
    ("predictions", "truth", "message"),
    [
        (
            make_table(probability=SCORES),
            make_table(label=spell_targets("cat", "dog")),
            "'dog'.*--labels",
        ),
        (make_table(normal=SCORES), make_table(label=TARGETS[:, 0]), "does 1 mean 'normal'"),
        (make_table(probability=SCORES), make_table(label=2 * TARGETS[:, 0] - 1), "only 1 and -1"),
        (make_table(Mass=SCORES), make_table(Edema=TARGETS[:, 0]), "share no label"),
        (
            make_table(cat=COMPLEMENTS, dog=SCORES),
            make_table(label=TARGETS[:, 0]),
            "has no positive",
        ),
        (
            make_table(probability=SCORES),
            make_table(label=[2, *TARGETS[1:, 0]]),
            "line 2.*'2' is no label",
        ),
        (
            make_table(probability=SCORES * 100),
            make_table(y=TARGETS[:, 0]),
            "column 'probability'.*percentages",
        ),
        (
            make_wide(PROBABILITIES).assign(Mass=[f"{score} mg" for score in SCORES]),
            make_wide(TARGETS),
            "mg' is not a number",
        ),
        (
            make_table(class_1=COMPLEMENTS, class_2=SCORES),
            make_table(label=TARGETS[:, 0]),
            "Use the same numbering",
        ),
        (
            make_wide(PROBABILITIES),
            make_long(np.where(TARGETS, "seen", "ruled out"), "note"),
            "'note' may say whether",
        ),
        (
            make_wide(PROBABILITIES, "012"),
            pd.concat(make_table(grade=2 * column) for column in TARGETS.T),
            "add a column 'reader'",
        ),
        (
            make_long(PROBABILITIES, "p")[1:],
            make_wide(TARGETS),
            "column 'Mass': the probability is empty",
        ),
        (
            make_wide(PROBABILITIES),
            pd.concat([make_long(TARGETS, "value"), make_long(1 - TARGETS, "value")[:1]]),
            "another value",
        ),
        (
            make_wide(PROBABILITIES),
            pd.concat([make_wide(TARGETS), make_wide(1 - TARGETS)[:1]]),
            "is a duplicate",
        ),
    ],
)
def test_ambiguous_tables_are_rejected(predictions, truth, message, read_csv_pair):
    with pytest.raises(InputError, match=message):
        read_csv_pair(predictions, truth)


def test_saturated_logits_keep_their_ranking():
    logits, truth = (
        make_wide(logit(PROBABILITIES) + 45),
        make_wide(TARGETS).assign(sex=["F", "M"] * (ROW_COUNT // 2)),
    )
    report = sevjax.score(logits, truth, logits=True, bootstrap=20)
    reference = sevjax.score(make_wide(PROBABILITIES), truth, bootstrap=20)
    assert report["auroc"]["macro"] == pytest.approx(roc_auc_score(TARGETS, PROBABILITIES))
    assert report["groups"]["sex"]["male"]["auroc"] == pytest.approx(
        roc_auc_score(TARGETS[1::2], PROBABILITIES[1::2])
    )
    assert report["curves"]["roc"] == reference["curves"]["roc"]
    assert report["intervals"]["auroc"] == reference["intervals"]["auroc"]


def test_logits_with_one_hot_truth_require_task(read_csv_pair):
    logits, classes = logit(PROBABILITIES), np.eye(3, dtype=int)[np.arange(ROW_COUNT) % 3]
    with pytest.raises(InputError, match="inputs to a softmax or to sigmoids"):
        read_csv_pair(make_wide(logits), make_wide(classes), logits=True)
    for task, expected in ("multi-label", expit(logits)), ("single-label", softmax(logits, axis=1)):
        examples = read_csv_pair(make_wide(logits), make_wide(classes), logits=True, task=task)
        np.testing.assert_allclose(examples.probabilities, expected)
        np.testing.assert_allclose(examples.ranking_scores, logit(expected))
    logits = np.c_[logits[:, 0] + 60, np.zeros(ROW_COUNT)]
    examples = read_examples(
        logits, 1 - TARGETS[:, 0], None, ReadOptions(logits=True, task="single-label")
    )
    assert auroc(examples.ranking_scores, examples.truth) == pytest.approx(
        roc_auc_score(TARGETS[:, 0], SCORES)
    )


@pytest.mark.parametrize(
    "values",
    [
        {"labels": [str(list(map(np.str_, names))) for names in LABEL_LISTS]},
        {"labels": ["\n".join(names) or "None" for names in LABEL_LISTS]},
        {"scp_codes": [str(dict.fromkeys(names, 0.0)) for names in LABEL_LISTS]},
        {
            "Reader 1": list(map(str, LABEL_LISTS)),
            "Reader 2": ["Mass"] * ROW_COUNT,
            "Reader 3": list(map(str, LABEL_LISTS)),
        },
    ],
)
def test_alternative_list_formats_are_parsed(read_csv_pair, values):
    np.testing.assert_array_equal(
        read_csv_pair(make_wide(PROBABILITIES), make_table(**values)).truth, TARGETS
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("Mass+Edema", r"as in Mass\|Edema"),
        ("{'Mass': 0, 'Edema': 1}", "gives each name a value"),
        ("#REF!", "not known"),
        ("unreadable", "--rename unreadable=NA"),
    ],
)
def test_subset_rejects_values_that_are_not_findings(read_csv_pair, value, message):
    truth = make_table(labels=[value, *map(str, LABEL_LISTS[1:])])
    with pytest.raises(InputError, match=message):
        read_csv_pair(make_wide(PROBABILITIES), truth, subset=True)
    if "NA" in message:
        assert (
            read_csv_pair(make_wide(PROBABILITIES), truth, rename={value: "NA"}).truth[0] == -1
        ).all()


def test_space_separated_class_indices_are_parsed(read_csv_pair):
    truth = make_table(Target=[" ".join(map(str, np.flatnonzero(row))) or "[]" for row in TARGETS])
    np.testing.assert_array_equal(
        read_csv_pair(make_wide(PROBABILITIES, "012"), truth).truth, TARGETS
    )


def test_reader_columns_are_aggregated_as_votes(read_csv_pair):
    predictions, targets = (
        make_table(probability=PROBABILITIES[:, 0]),
        make_wide(TARGETS, ["reader1", "reader2", "reader3"]),
    )
    np.testing.assert_array_equal(
        read_csv_pair(predictions, targets).truth[:, 0], TARGETS.sum(axis=1) > 1
    )
    np.testing.assert_array_equal(
        read_csv_pair(predictions, targets, votes="any").truth[:, 0], TARGETS.any(axis=1)
    )
    with pytest.raises(InputError, match="share no label"):
        read_csv_pair(predictions, targets.assign(gold=TARGETS[:, 0]))
    grades = TARGETS.sum(axis=1)
    truth = make_table(grader_a=grades, grader_b=0, grader_c=grades)
    np.testing.assert_array_equal(
        read_csv_pair(make_table(grade=grades), truth).truth.argmax(axis=1), grades
    )


@pytest.mark.parametrize(
    ("predicted_format", "true_format"), [("images/{}.png", "{}"), ("{}", "{}.dcm")]
)
def test_ids_match_with_or_without_file_suffix(read_csv_pair, predicted_format, true_format):
    predictions = make_wide(PROBABILITIES).assign(id=list(map(predicted_format.format, IDS)))
    truth = make_wide(TARGETS).assign(id=list(map(true_format.format, IDS)))[::-1]
    np.testing.assert_array_equal(read_csv_pair(predictions, truth).truth, TARGETS)


def test_workbook_sheets_supply_predictions_truth_and_tree(tmp_path):
    tree = pd.DataFrame({"label": LABELS, "parent": ["Lung", "Lung", "Pleura"]})
    with pd.ExcelWriter(workbook := tmp_path / "study.xlsx") as writer:
        for name, frame in {
            "Model": make_wide(PROBABILITIES),
            "Truth": make_wide(TARGETS),
            "Tree": tree,
        }.items():
            frame.to_excel(writer, sheet_name=name, index=False)
    examples = read_examples(
        f"{workbook}#Model", f"{workbook}#truth", f"{workbook}#Tree", ReadOptions()
    )
    np.testing.assert_array_equal(examples.truth, TARGETS)
    assert examples.hierarchy.height == 2
    with pytest.raises(InputError, match="Name one of Model, Truth, Tree"):
        read_examples(f"{workbook}#Scores", workbook, None, ReadOptions())


def test_subset_rejects_descendants_and_abbreviations_of_labels(read_csv_pair):
    predictions, tree = (
        make_wide(PROBABILITIES[:, :2], ["Lesion", "Edema"]),
        {"Lesion": ["Mass"], "Lung": ["Edema"]},
    )
    truth = make_table(labels=list(map(str, LABEL_LISTS)))
    with pytest.raises(InputError, match="pass --rename Mass=Lesion"):
        read_csv_pair(predictions, truth, tree, subset=True)
    examples = read_csv_pair(predictions, truth, tree, subset=True, rename={"Mass": "Lesion"})
    np.testing.assert_array_equal(examples.truth, TARGETS[:, :2])
    with pytest.raises(InputError, match="Did you mean 'Pleural Effusion'"):
        read_csv_pair(
            make_wide(PROBABILITIES),
            make_table(labels=["PEff", *map(str, LABEL_LISTS[1:])]),
            subset=True,
        )
