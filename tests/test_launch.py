"""Tests the launch scripts on a PATH that holds only mocks and a few file utilities."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

LAUNCH_DIRECTORY = Path(__file__).parents[1] / "launch"
TOOLS = ("bash", "sh", "env", "dirname", "sed", "seq", "mkdir", "rm", "tar", "gzip", "true")
TOOLS += ("setsid", "flock", "tail", "timeout")
CONFIG_FLAG = "--config=configs/tiny.py"
SPECIAL_CHARACTERS_FLAG = (
    """--config.data.name=a  b 'c' "d" $HOME $(exit 3) `exit 4` \\ * & ; é\nnext"""
)
WORKDIR_FLAG = "--workdir=gs://runs/my run"
SLICE_FLAGS = ("--name=t", "--zone=z", "--accelerator-type=v5litepod-16", CONFIG_FLAG, WORKDIR_FLAG)

# Every mock logs its call. `next NAME DEFAULT` pops the next of the test's responses for NAME.
MOCK_PREAMBLE = r"""#!/bin/sh
printf '%s\0' "${0##*/}" "$@" END >>"$HOME/calls"
next() {
  set -- "$HOME/$1" "$2"
  [ -f "$1" ] && read -r response rest <"$1" && echo "$rest" >"$1"
  response=${response:-$2}
}
for last; do :; done
"""
MOCKS = {
    "gcloud": """case "$2 $4" in
        *create) next create 0; exit "$response" ;;
        *describe) next states ACTIVE; echo "$response" ;;
        *scp) /bin/cp "$5" "$HOME" ;;
        *ssh) cd && next ssh stable && case $response in
            dropped | lost) timeout -s HUP 0.3 sh -c "${8#--command=}" ;; esac
            [ "$response" = lost ] && exit 255
            exec sh -c "${8#--command=}" ;;
        ls*) next report 0; exit "$response" ;;
    esac""",
    "sbatch": 'sh -c "${last#--wrap=}"',
    "srun": 'shift 2; exec "$@"',
    "gcsfuse": "echo --metadata-cache-negative-ttl-secs",
    "mountpoint": 'next mounted 1; exit "$response"',
    "mv": 'next rename 0; exit "$response"',
    "nvidia-smi": 'next gpu 0; exit "$response"',
    **dict.fromkeys(("scontrol", "sleep", "fusermount", "python3", "curl", "sudo", "find"), ""),
}
LOCAL_SH_MOCK = """[ "$1" = true ] && exit
echo "$SEVJAX_EXTRAS $JAX_PLATFORMS $JAX_LOCAL_DEVICE_IDS" >"$HOME/environment"
next seconds 0; /bin/sleep "$response"; response=
next trainer 0; exit "$response"
"""


@pytest.fixture(scope="module")
def mock_environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("launch")
    project, bin_directory = directory / "my project", directory / "bin"
    shutil.copytree(LAUNCH_DIRECTORY, project / "launch")
    for name in (
        "sevjax/main.py",
        "configs/tiny.py",
        "pyproject.toml",
        "README.md",
        "LICENSE",
        ".python-version",
    ):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    bin_directory.mkdir()
    for tool in TOOLS:
        (bin_directory / tool).symlink_to(shutil.which(tool))
    mocks = {bin_directory / name: body for name, body in MOCKS.items()}
    for file, body in (mocks | {project / "launch/local.sh": LOCAL_SH_MOCK}).items():
        file.write_text(MOCK_PREAMBLE + body)
        file.chmod(0o755)
    return project, bin_directory


@pytest.fixture
def run_launcher(mock_environment, tmp_path):
    project, bin_directory = mock_environment

    def run_script(script, *flags, restarts=0, **responses):
        for name, values in responses.items():
            (tmp_path / name).write_text(f"{values}\n")
        log = tmp_path / "calls"
        log.write_text("")
        environment = {"PATH": bin_directory, "HOME": tmp_path, "TMPDIR": tmp_path}
        environment |= {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
        command = [project / "launch" / script, *flags]
        result = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        result.calls = [call.split("\0") for call in log.read_text().split("\0END\0")[:-1]]
        return result

    return run_script


def get_trainer_calls(result):
    return [call[4:] for call in result.calls if call[:2] == ["local.sh", "python"]]


def get_resource_operations(result):
    verbs = (call[4] for call in result.calls if "queued-resources" in call)
    return [verb for verb in verbs if verb != "describe"]


@pytest.mark.parametrize(
    ("script", "script_flags", "added_flags", "environment"),
    [
        ("gpu.sh", [], [], "cuda cuda,cpu"),
        ("tpu_vm.sh", [], [], "tpu tpu,cpu"),
        ("tpu_slice.sh", SLICE_FLAGS[:3], ["--distributed"], "tpu tpu,cpu"),
        ("slurm.sh", ["--nodes=2", "--gpus-per-node", "2"], ["--distributed"], "cuda cuda,cpu 0,1"),
    ],
)
def test_flags_are_forwarded_verbatim(
    run_launcher, tmp_path, script, script_flags, added_flags, environment
):
    result = run_launcher(
        script,
        *script_flags,
        CONFIG_FLAG,
        SPECIAL_CHARACTERS_FLAG,
        WORKDIR_FLAG,
        "--config.data.dir",
        "gs://data/x rays",
    )
    assert result.returncode == 0, result.stderr
    write_mount, read_mount = tmp_path / "gcs/write/runs", tmp_path / "gcs/read/data"
    path_flags = [f"--workdir={write_mount}/my run", f"--config.data.dir={read_mount}/x rays"]
    assert get_trainer_calls(result) == [
        [CONFIG_FLAG, SPECIAL_CHARACTERS_FLAG, *path_flags, *added_flags]
    ]
    assert (tmp_path / "environment").read_text().strip() == environment
    mounts = {call[-1]: call for call in result.calls if call[0] == "gcsfuse"}
    assert "--metadata-cache-negative-ttl-secs=0" in mounts[str(write_mount)]
    assert "ro" in mounts[str(read_mount)]
    assert not list((write_mount / "my run").iterdir())


@pytest.mark.parametrize(
    ("script", "script_flags", "expected_text"),
    [
        ("gpu.sh", [], "nvidia-smi"),
        ("tpu_vm.sh", [], "apt-get install"),
        ("tpu_slice.sh", SLICE_FLAGS[:3], "--runtime-version=v2-alpha-tpuv5-lite --spot"),
        ("slurm.sh", ["--sbatch=--time=4:00:00"], "--export=ALL --time=4:00:00"),
    ],
)
def test_dry_run_prints_commands_without_running_them(
    run_launcher, tmp_path, script, script_flags, expected_text
):
    result = run_launcher(script, *script_flags, CONFIG_FLAG, WORKDIR_FLAG, "--dry-run")
    assert (result.returncode, result.stderr, result.calls) == (0, "", [])
    assert [file.name for file in tmp_path.iterdir()] == ["calls"]
    for step in (expected_text, "gcsfuse", "local.sh", "python -m sevjax.main"):
        assert step in result.stdout


def test_dry_run_output_is_shell_quoted(run_launcher):
    assert (
        shlex.split(
            run_launcher("gpu.sh", "--dry-run", CONFIG_FLAG, SPECIAL_CHARACTERS_FLAG).stdout
        )[-1]
        == SPECIAL_CHARACTERS_FLAG
    )


@pytest.mark.parametrize(
    ("responses", "status", "slice_count", "run_count"),
    [
        ({"states": "PROVISIONING ACTIVE SUSPENDING SUSPENDED", "trainer": 255}, 0, 2, 2),
        ({"states": "ACTIVE SUSPENDED SUSPENDED"}, 0, 2, 2),
        ({"states": "ACTIVE ACTIVE SUSPENDED", "report": 1}, 0, 2, 2),
        ({"states": "SUSPENDED SUSPENDED"}, 1, 2, 0),
        ({"states": "FAILED"}, 1, 1, 0),
        ({"trainer": 1}, 1, 1, 1),
    ],
    ids=["preempted", "ssh_lost", "no_report", "relaunch_limit", "no_quota", "trainer_failed"],
)
def test_slice_is_recreated_only_after_preemption(
    run_launcher, responses, status, slice_count, run_count
):
    result = run_launcher("tpu_slice.sh", *SLICE_FLAGS, "--max-relaunches=1", **responses)
    assert result.returncode == status, result.stderr
    assert get_resource_operations(result) == ["create", "delete"] * slice_count
    assert len(get_trainer_calls(result)) == run_count


@pytest.mark.parametrize("failure", ["dropped", "lost"])
def test_ssh_failure_neither_stops_nor_restarts_trainer(run_launcher, failure):
    """gcloud itself retries a "dropped" connection. The script must retry a "lost" one."""
    result = run_launcher("tpu_slice.sh", *SLICE_FLAGS, ssh=f"stable {failure}", seconds=0.8)
    assert result.returncode == 0, result.stderr
    assert (get_resource_operations(result), len(get_trainer_calls(result))) == (
        ["create", "delete"],
        1,
    )


def test_slice_is_deleted_if_report_never_appears(run_launcher):
    result = run_launcher("tpu_slice.sh", *SLICE_FLAGS, report="1 " * 9)
    assert (result.returncode, get_resource_operations(result)) == (1, ["create", "delete"])
    assert len(get_trainer_calls(result)) == 1


def test_data_bucket_is_remounted_and_metadata_cache_is_warmed(run_launcher, tmp_path):
    path_flags = "--config.data.dir=gs://data/x", "--config.train.start_from=gs://data/run"
    result = run_launcher("gpu.sh", CONFIG_FLAG, WORKDIR_FLAG, *path_flags, mounted="0 0 0")
    calls = [call for call in result.calls if call[0] in ("fusermount", "gcsfuse", "find")]
    assert [call[0] for call in calls] == ["fusermount", "gcsfuse", "find", "find"]
    assert {"ro", "--metadata-cache-ttl-secs=-1", "--stat-cache-max-size-mb=-1"} < set(calls[1])
    assert calls[2][1] == str(tmp_path / "gcs/read/data/x")


def test_existing_slice_with_same_name_is_not_deleted(run_launcher):
    result = run_launcher("tpu_slice.sh", *SLICE_FLAGS, create=1)
    assert (result.returncode, get_resource_operations(result)) == (1, ["create"])


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [(130, 0, True), (143, 19, True), (130, 20, False), (0, 0, False), (1, 0, False)],
)
def test_slurm_requeues_only_an_interrupted_run(run_launcher, status, restarts, requeued):
    result = run_launcher("slurm.sh", CONFIG_FLAG, trainer=status, restarts=restarts)
    assert get_trainer_calls(result) == [[CONFIG_FLAG]]
    assert (["scontrol", "requeue", "7"] in result.calls) == requeued
    assert bool(result.returncode) == bool(status)


@pytest.mark.parametrize(
    ("command", "responses", "message"),
    [
        (["gpu.sh"], {}, "--config is required"),
        (["gpu.sh", CONFIG_FLAG], {"gpu": 9}, "no NVIDIA GPU"),
        (["gpu.sh", CONFIG_FLAG, WORKDIR_FLAG], {"rename": 1}, "--enable-hierarchical-namespace"),
        (["gpu.sh", CONFIG_FLAG, "--workdir=gs:///run"], {}, "no valid bucket"),
        (["slurm.sh", CONFIG_FLAG, "--nodes=two"], {}, "not 'two'"),
        (["slurm.sh", CONFIG_FLAG, "--max-relaunches=-1"], {}, "non-negative integer"),
        (
            ["tpu_slice.sh", *SLICE_FLAGS[1:]],
            {},
            "--name, --zone and --accelerator-type are required",
        ),
        (["tpu_slice.sh", *SLICE_FLAGS, "--workdir=runs/a"], {}, "--workdir=gs://"),
        (["tpu_slice.sh", *SLICE_FLAGS, "--config.data.dir=data"], {}, "cannot read data"),
        (["tpu_slice.sh", *SLICE_FLAGS, "--config=mine.py"], {}, "cannot read mine.py"),
        (["tpu_slice.sh", *SLICE_FLAGS, "--accelerator-type=v9-8"], {}, "--runtime-version"),
    ],
)
def test_invalid_setup_fails_before_provisioning_or_training(
    run_launcher, command, responses, message
):
    result = run_launcher(*command, **responses)
    assert (result.returncode, get_trainer_calls(result), get_resource_operations(result)) == (
        1,
        [],
        [],
    )
    assert message in result.stderr


def test_extras_variable_selects_cuda_12(run_launcher, tmp_path, mock_environment):
    project, bin_directory = mock_environment
    environment = {"PATH": bin_directory, "HOME": tmp_path, "SEVJAX_EXTRAS": "cuda12"}
    subprocess.run([project / "launch/gpu.sh", CONFIG_FLAG], env=environment, check=True)
    assert (tmp_path / "environment").read_text().split() == ["cuda12", "cuda,cpu"]


def test_local_launcher_requests_the_pinned_python_from_uv_once(tmp_path):
    uv = tmp_path / "uv"
    uv.write_text(MOCK_PREAMBLE + '[ "$1" != venv ] || mkdir -p "$last"')
    uv.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": tmp_path}
    environment["SEVJAX_VENV"] = venv = tmp_path / "environment"
    for _ in range(2):
        subprocess.run([LAUNCH_DIRECTORY / "local.sh", "true"], env=environment, check=True)
    create, install, _ = (tmp_path / "calls").read_text().replace("\0", " ").split(" END ")
    version = (LAUNCH_DIRECTORY.parent / ".python-version").read_text().strip()
    assert create == f"uv venv --quiet --python {version} {venv}"
    assert install.startswith(f"uv pip install --quiet --python {venv}/bin/python --editable")
