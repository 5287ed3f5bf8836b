import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sevjax.errors import InputError
from sevjax.tables.hierarchies import BUNDLED_TREES, load_hierarchy, read_edges

LABELS = ["Lung Opacity", "Edema", "Mass", "Fracture"]
LCA = [[0, 1, 1, 2], [1, 0, 1, 2], [1, 1, 0, 2], [2, 2, 2, 0]]
TREE = {"Lung Opacity": None, "Edema": "Lung Opacity", "Mass": "Lung Opacity", "Fracture": None}


def load_tree(tmp_path, content, labels=LABELS):
    if isinstance(content, str):
        path = tmp_path / ("tree.json" if content[0] in "[{" else "tree.csv")
        path.write_text(content, encoding="utf-8")
        return load_hierarchy(path, labels)
    return load_hierarchy(content, labels)


@pytest.mark.parametrize(
    "content",
    [
        TREE,
        json.dumps(TREE),
        pd.DataFrame(TREE.items(), columns=["label", "parent"]),
        "id,name,parent_id\n1,Lung Opacity,\n2,Edema,1.0\n3,Mass,1.0\n4,Fracture,\n",
        json.dumps([{"label": name, "parent": parent} for name, parent in TREE.items()]),
        {"Lung Opacity": ["Edema", "Mass"], "Fracture": []},
        {"all": {"lung_opacity": {"edema": None, "mass": {}}, "fracture": None}},
        {"Lung Opacity": ["Edema", "Mass"], "all": ["Lung Opacity", "Fracture"]},
        "label,parent\nLung Opacity,\nEdema,Lung Opacity\nMass,Lung Opacity\nFracture,\n",
        "Our tree\nParent;Label\nLUNG OPACITY;Edema\nlung_opacity;Mass\nNA;Fracture\n",
        "label,parent\nLung Opacity,root\nEdema,Lung Opacity\nMass,Lung Opacity\nFracture,root\n",
        "Lung Opacity,\nEdema,Lung Opacity\nMass,Lung Opacity\nFracture,\n",
        "Edema,Lung Opacity\nMass,Lung Opacity\nFracture\n",
        "Lung Opacity;Edema\nLung Opacity;Mass\nFracture;Fracture\n",
        "finding,parent,harm\nEdema,Lung Opacity,\nMass,Lung Opacity,\nFracture,Fracture,\n",
        "group,finding\nLung Opacity,Edema\nLung Opacity,Mass\nFracture,Fracture\n",
        "Our tree\nLevel 1,Level 2,Notes\nLung Opacity,Edema,x\nLung Opacity,Mass,y\nFracture,,z\n",
        "label,parent\nLung Opacity\nFracture\nEdema,Lung Opacity\nMass,Lung Opacity\n",
    ],
)
def test_all_formats_give_same_tree(tmp_path, content):
    hierarchy = load_tree(tmp_path, content)
    assert hierarchy.lca.tolist() == LCA
    assert hierarchy.nodes == ("Lung Opacity (itself)", "Edema", "Mass", "Fracture", "Lung Opacity")
    assert load_tree(tmp_path, json.dumps(hierarchy.to_json())) == hierarchy


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,parent\na,b\nb,c\nc,a\n", r"tree.csv: .*cycle: 'a' is under 'b' is under 'c'"),
        (
            "label,parent\nMass,a\nMass,b\n",
            "'Mass' has two parents: 'a' on line 2 and 'b' on line 3",
        ),
        ('{"Mass": "a", "Mass": "b"}', "tree.json: 'Mass' has two parents"),
        ({"a": ["Mass"], "b": ["Mass"]}, "'Mass' has two parents"),
        ({"Oedema": None, "Mass": None}, "'Edema' is not in the tree. Did you mean 'Oedema'"),
        (TREE | {"Mass": "Lung Opacty"}, "'Lung Opacty' has no row. Did you mean 'Lung Opacity'"),
        ({"a": ["b"], "c": "d"}, "could name a parent or a child"),
        ("Our tree\nMass,a\nEdema,a\na,all\nFracture,all\n", "line 1 may be a header"),
        ("a,b\nMass,all\nEdema,all\n", "line 1 may be a header"),
        ("code,name\na,Mass\nb,Edema\nc,Fracture\nd,Lung Opacity\n", "match one to one"),
        ("label,parent\n,Mass\n", "on line 2 has no name"),
        ('{"a": ', "not valid JSON"),
        ({str(i): str(i + 1) for i in range(200)}, "deep; the limit is 100"),
        (["J18.9", "Pneumonia"], "'Pneumonia' is not an ICD-10 code"),
    ],
)
def test_invalid_trees_are_rejected_with_node_names(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_tree(tmp_path, content)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (2, 0, 1)])
@pytest.mark.parametrize("has_header", [True, False])
def test_level_columns_are_read_in_any_order(tmp_path, order, has_header):
    paths = [
        *(("NORM", "NORM", "NORM"), ("MI", "IMI", "ILMI"), ("MI", "IMI", "IPMI")),
        *(("MI", "AMI", "ASMI"), ("STTC", "STTC", "NDT"), ("STTC", "STTC", "DIG")),
        ("STTC", "ISCA", "ISCAL"),
    ]
    rows = [("diagnostic_class", "diagnostic_subclass", "code")] * has_header + paths
    text = "".join(",".join(row[index] for index in order) + "\n" for row in rows)
    expected_heights = [
        [3 - sum(left[:depth] == right[:depth] for depth in (1, 2, 3)) for left in paths]
        for right in paths
    ]
    assert load_tree(tmp_path, text, [path[2] for path in paths]).lca.tolist() == expected_heights


def test_all_nodes_with_multiple_parents_are_reported_together(tmp_path):
    with pytest.raises(InputError, match="2 nodes have several parents") as error:
        load_tree(tmp_path, "label,parent\nMass,a\nEdema,a\nMass,b\nEdema,c\nEdema,d\nFracture,a\n")
    assert "'Mass' has two parents: 'a' on line 2 and 'b' on line 4" in str(error.value)
    assert "'Edema' has 3 parents" in str(error.value)


def test_bundled_trees_load_by_name():
    assert [len(read_edges(name)) for name in BUNDLED_TREES] == [19, 15, 120, 11, 483]
    assert load_hierarchy("CIFAR-100").height == 2
    with pytest.raises(InputError, match="Did you mean 'chexpert'"):
        load_hierarchy("chexpret")


def test_heights_are_computed_from_complete_tree():
    hierarchy = load_hierarchy("icd10cm_respiratory", ["J0100", "j01.01", "J00"])
    assert hierarchy.nodes[3:] == ("J01.0", "J01", "J00-J06")
    np.testing.assert_array_equal(hierarchy.lca[0], [0, 1, 3])


def test_icd10_tree_covers_all_chapters():
    codes = ["J189", "j18.1", "J15.0", "J45.909", "I50.9", "C50.911", "S72.001A", "J46", "B21.0"]
    parent = dict(load_hierarchy("icd10", codes).edges)

    def get_path(node):
        return [*get_path(parent[node]), node] if node else []

    assert get_path("J189") == ["J00-J99", "J09-J18", "J18", "J189"]
    assert get_path("C50.911") == ["C00-D49", "C50-C50", "C50", "C50.911"]
    assert get_path("S72.001A") == ["S00-T88", "S70-S79", "S72", "S72.001A"]
    assert get_path("J46") == ["J00-J99", "J40-J4A", "J46"]  # Only in WHO's edition.
    assert get_path("B21.0") == ["A00-B99", "B21", "B21.0"]
    np.testing.assert_array_equal(load_hierarchy(codes, codes).lca[0, :5], [0, 1, 2, 3, 4])


@pytest.mark.parametrize("header", ["", "code\n"])
def test_icd10_code_file_is_read(tmp_path, header):
    assert load_tree(tmp_path, header + "J18.9\nJ181\n", None).nodes[:3] == (
        "J18.9",
        "J18.1",
        "J18",
    )


def test_icd10_tree_matches_bundled_chapter():
    chapter = read_edges("icd10cm_respiratory")
    assert set(read_edges([code for code, _ in chapter if "-" not in code])) == set(chapter)


_NAMES = st.sampled_from(["a", "A", "b", "c", "", "label", "parent", "J18", "a (itself)", 1, None])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.recursive(
        _NAMES,
        lambda children: (
            st.lists(children, max_size=3) | st.dictionaries(_NAMES, children, max_size=3)
        ),
    )
)
def test_arbitrary_structure_loads_or_raises_input_error(content):
    try:
        hierarchy = load_hierarchy({"top": content}, ["a", "b"])
    except InputError as error:
        assert str(error).startswith("The hierarchy: ")
    else:
        assert hierarchy.lca[0, 1] == hierarchy.lca[1, 0] > 0 == hierarchy.lca[0, 0]


def test_harm_and_attribute_columns_are_not_levels(tmp_path):
    (file := tmp_path / "tree.csv").write_text(
        "class,subclass,snomed,urgency,harm\nLesion,Mass,12,high,5\nLesion,Nodule,13,low,\n"
        "Pleura,Effusion,14,high,2\nPleura,,15,,3\n"
    )
    tree = load_hierarchy(file)
    assert tree.labels == ("Mass", "Nodule", "Effusion")
    assert dict(tree.harms) == {"Mass": 5, "Effusion": 2, "Pleura": 3}


@pytest.mark.parametrize(
    "text",
    [
        "group,finding,owner\nA,a,X\nA,b,X\nB,c,X\nC,d,Y\n",
        "Mass,Lesion,5\nNodule,Lesion,2\nEffusion,Pleura,1\n",
    ],
)
def test_ambiguous_level_column_is_rejected(tmp_path, text):
    (file := tmp_path / "tree.csv").write_text(text)
    with pytest.raises(InputError, match="may not be a level"):
        load_hierarchy(file)


def test_published_ptbxl_statements_are_read(tmp_path):
    (file := tmp_path / "scp_statements.csv").write_text(
        ",description,diagnostic,diagnostic_class,diagnostic_subclass,Statement Category,AHA code\n"
        "NORM,normal,1.0,NORM,NORM,Normal,1\nIMI,inferior,1.0,MI,IMI,Infarction,161\n"
        "ILMI,inferolateral,1.0,MI,IMI,Infarction,\nAMI,anterior,1.0,MI,AMI,Infarction,160\n"
    )
    assert dict(read_edges(file)) == {"NORM": "", "MI": "", "IMI": "MI", "ILMI": "IMI", "AMI": "MI"}
