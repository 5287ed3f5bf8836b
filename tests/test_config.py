from pathlib import Path

import pytest

from sevjax.cli._arguments import parse_with_overrides
from sevjax.config import default_config, load_config, resolve
from sevjax.errors import InputError
from sevjax.main import build_parser, get_default_workdir, main

README_CONFIG = "configs/bnn_densenet.py"
CONFIGS = sorted((Path(__file__).parents[1] / "configs").glob("*.py"))


def resolve_readme_config(**overrides):
    return resolve(
        load_config(README_CONFIG),
        {key.replace("__", "."): value for key, value in overrides.items()},
    )


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_bundled_config_is_valid_and_round_trips_through_json(file):
    experiment = resolve(load_config(file), {"data.dir": "data"})
    assert resolve(experiment.to_json()) == experiment


def test_config_without_data_runs_demonstration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo, real = resolve_readme_config(), resolve_readme_config(data__dir="data")
    assert (demo.data.name, demo.model.pretrained) == ("phantoms", False)
    assert (real.data.name, real.model.name, real.model.pretrained) == (
        "chestxray14",
        "densenet121",
        True,
    )
    assert demo.inference.method == real.inference.method == "mean_field"
    assert get_default_workdir(README_CONFIG, demo.to_json()) != get_default_workdir(
        README_CONFIG, real.to_json()
    )


def test_overrides_take_precedence_over_demonstration_settings():
    demo = resolve_readme_config(
        model__name="densenet121", data__image_size="224", train__epochs="4"
    )
    assert (demo.model.name, demo.data.image_size, demo.train.epochs) == ("densenet121", 224, 4)
    assert resolve_readme_config(model__pretrained="True").model.name == "densenet121"
    assert resolve_readme_config(data__name="mnist").data.name == "mnist"


def test_flags_accept_common_syntax_variants():
    flags = "--config.model.pretrained=false --config.seed 3 --config.train.learning_rate=1 "
    flags += "--config.evaluation.noise_levels=(0.1,1) --config.evaluation.localise"
    arguments = parse_with_overrides(build_parser(), ["--config", README_CONFIG, *flags.split()])
    experiment = resolve(default_config(), arguments.overrides)
    assert (experiment.model.pretrained, experiment.seed) == (False, 3)
    assert experiment.train.learning_rate == 1.0 and experiment.evaluation.localise
    assert experiment.evaluation.noise_levels == (0.1, 1.0)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.epoch=3", "Did you mean 'train.epochs'"),
        ("--config.model.name=densnet121", "Did you mean 'densenet121'"),
        ("--config.train.epochs=1.5", "expected an integer"),
        ("--config.train.epochs=0", "train.epochs is 0"),
        ("--config.train.learning_rate=nan", "expected a number"),
        ("--config.model.pretrained=maybe", "True or False"),
        ("--config.inference.estimator=flipout", "inference.fit=joint"),
        ("--config.data.dir=", "data.dir is empty"),
        ("--config.data.dir=no/such/directory", "no/such/directory"),
        ("--config.data.dir=.", "Data_Entry"),
        ("--config.data.name=chestxray14", "data.dir"),
        ("--config=configs/bnn_densnet.py", "Did you mean 'configs/bnn_densenet.py'"),
    ],
)
def test_invalid_flag_fails_before_writing_output(flag, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([f"--config={README_CONFIG}", flag]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.train.epoch = 1", r"custom.py, line 4.*Did you mean .epochs"),
        ("config.seed = sead", r"custom.py, line 4: NameError"),
        ("config.seed = 1", "return config"),
    ],
)
def test_config_file_error_reports_line_without_config_dump(tmp_path, line, message):
    file = tmp_path / "custom.py"
    preamble = "from sevjax.config import default_config\ndef get_config():\n"
    file.write_text(f"{preamble}    config = default_config()\n    {line}\n")
    with pytest.raises(InputError, match=message) as raised:
        load_config(file)
    assert "batch_size" not in str(raised.value)


def test_tilde_in_path_expands_to_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "custom.json").write_text("{}")
    flags = {"train.start_from": "~/a", "inference.member_runs": "~/b,c"}
    experiment = resolve(load_config("~/custom.json"), flags)
    assert experiment.train.start_from == f"{tmp_path}/a"
    assert experiment.inference.member_runs == (f"{tmp_path}/b", "c")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"train": {"epoch": 1}}', "Did you mean 'train.epochs'"),
        ('{"train": {"epochs": [1]}}', "expected an integer"),
        ('{"train": {"epochs": true}}', "expected an integer"),
        ('{"model": {"module": 3}}', "flax.linen module"),
        ('{"train.epochs": 1}', "custom.json.*dots"),
        ("train: 1", "custom.json is not valid JSON"),
    ],
)
def test_invalid_json_config_raises(tmp_path, content, message):
    (tmp_path / "custom.json").write_text(content)
    with pytest.raises(InputError, match=message):
        resolve(load_config(tmp_path / "custom.json"))


def test_bucket_url_as_workdir_is_rejected(capsys):
    with pytest.raises(SystemExit):
        main([f"--config={README_CONFIG}", "--workdir=gs://bucket/run"])
    assert "Mount the bucket" in capsys.readouterr().err
