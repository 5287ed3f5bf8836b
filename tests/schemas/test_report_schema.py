import json
import subprocess
import sys
import types
import typing
from pathlib import Path

import numpy as np
import pytest

import sevjax
from sevjax.schemas.comparison import Comparison, ComparisonOfTwo
from sevjax.schemas.report import Report


def get_field_types(hint_type, bindings):
    """Returns a TypedDict's {key: (type, type variable bindings)}, including inherited keys."""
    origin = typing.get_origin(hint_type) or hint_type
    arguments = [bindings.get(argument, argument) for argument in typing.get_args(hint_type)]
    bindings = dict(zip(getattr(origin, "__parameters__", ()), arguments, strict=True))
    result = {key: (hint, bindings) for key, hint in typing.get_type_hints(origin).items()}
    for base in getattr(origin, "__orig_bases__", ()):
        if typing.is_typeddict(typing.get_origin(base) or base):
            result |= get_field_types(base, bindings)
    return result


def find_mismatches(value, hint_type, path="report", bindings=types.MappingProxyType({})):
    """Returns a message, with its key path, for each part of `value` that violates `hint_type`."""
    hint_type = bindings.get(hint_type, hint_type)
    hint_type = hint_type.__value__ if isinstance(hint_type, typing.TypeAliasType) else hint_type
    origin, arguments = typing.get_origin(hint_type) or hint_type, typing.get_args(hint_type)
    if hint_type is typing.Any:
        return []
    if origin in (typing.Union, types.UnionType):
        return min(
            (find_mismatches(value, argument, path, bindings) for argument in arguments), key=len
        )
    if typing.is_typeddict(origin) and type(value) is dict:
        field_types = get_field_types(hint_type, bindings)
        result = [
            f"{path}.{key} is not in {origin.__name__}" for key in value.keys() - field_types.keys()
        ]
        result += [f"{path}.{key} is missing" for key in origin.__required_keys__ - value.keys()]
        for key in field_types.keys() & value.keys():
            result += find_mismatches(
                value[key], field_types[key][0], f"{path}.{key}", field_types[key][1]
            )
        return result
    if origin in (list, dict) and type(value) is origin:
        items = value.items() if origin is dict else enumerate(value)
        return [
            error
            for key, item in items
            for error in find_mismatches(item, arguments[-1], f"{path}.{key}", bindings)
        ]
    is_valid = type(value) is origin or (origin is float and type(value) is int)
    return [] if is_valid else [f"{path} is {type(value).__name__}, not {hint_type}"]


@pytest.mark.parametrize("multi_label", [True, False])
def test_reports_and_comparisons_match_schemas(multi_label, make_tables):
    p, truth = make_tables(multi_label=multi_label)
    truth["sex"] = np.resize(["F", "M"], len(truth))
    grades = False if multi_label else list(p.columns[1:])
    validation = make_tables(seed=1, multi_label=multi_label)
    report = sevjax.score(
        p, truth, "chexpert", validation=validation, grades=grades, group_by="sex", bootstrap=20
    )
    assert find_mismatches(report, Report) == []
    assert (
        find_mismatches(sevjax.compare(p, p, truth, "chexpert", bootstrap=20), ComparisonOfTwo)
        == []
    )
    assert (
        find_mismatches(sevjax.compare([p, p, p], truth, group_by="sex", bootstrap=20), Comparison)
        == []
    )


def test_run_reports_match_schema(deterministic_run, bayesian_run):
    for run_directory in deterministic_run, bayesian_run, Path(__file__).parents[1] / "stored_run":
        assert (
            find_mismatches(json.loads((run_directory / "report.json").read_text("utf-8")), Report)
            == []
        )


def test_schema_check_detects_unknown_missing_and_mistyped_keys(make_tables):
    report = sevjax.score(*make_tables(), "chexpert", bootstrap=20)
    report["rules"]["crm"]["new"] = 1
    report["intervals"]["auroc"]["macro"] = 0.5
    del report["unknown"]["cells"]
    assert sorted(message.split(" is ")[0] for message in find_mismatches(report, Report)) == [
        "report.intervals.auroc.macro",
        "report.rules.crm.new",
        "report.unknown.cells",
    ]


def test_report_schema_does_not_import_numpy():
    code = "import sys, sevjax.schemas.report; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
