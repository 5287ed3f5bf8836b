"""Each public function documents its arguments, and its example runs."""

import doctest
import inspect
import shutil

import numpy as np
import pytest
from PIL import Image

import sevjax


@pytest.mark.parametrize("name", sorted(set(sevjax.__all__) - {"InputError"}))
def test_docstring_is_complete_and_doctest_passes(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    symbol = getattr(sevjax, name)
    docstring = inspect.getdoc(symbol)
    assert inspect.isclass(symbol) or ("Args:" in docstring and "Returns:" in docstring)
    if "runs/first" in docstring:
        shutil.copytree(request.getfixturevalue("deterministic_run"), "runs/first")
        (tmp_path / "xrays").mkdir()
        Image.new("L", (16, 16), 128).save("xrays/chest.png")
    namespace = vars(inspect.getmodule(symbol)) | {"sevjax": sevjax, "np": np}
    example = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed
