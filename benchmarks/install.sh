#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, each in a new environment outside the
# checkout, and trains and scores with each. It runs the README's install commands.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
unset PYTHONPATH

PATH=$(dirname "$("$root/launch/find_uv.sh")"):$PATH
python_version=$(<"$root/.python-version")
git clone --quiet "$root" source
uv build --quiet --python "$python_version" --wheel --out-dir wheels source
rm -rf source

# Arguments: a name, the requirement to install, and flags for the training command.
install_and_run() (
  mkdir "$1" && cd "$1"
  export SEVJAX_CACHE=$PWD/cache
  uv venv --quiet --python "$python_version"
  # shellcheck disable=SC1091
  source .venv/bin/activate
  uv pip install --quiet "$2"
  python -m sevjax.main --config=configs/bnn_densenet.py "${@:3}"
  sevjax score --predictions runs/*/predictions.csv --truth runs/*/truth.csv \
    --hierarchy runs/*/hierarchy.json --html report.html
  test -f .venv/lib/python*/site-packages/sevjax/py.typed
  grep '"commit"' runs/*/report.json
  echo "Installed from $1 on $(python --version), trained and scored."
)

install_and_run wheel "$temporary_directory"/wheels/*.whl
install_and_run git "git+file://$root" --config.train.epochs=1 --config.data.max_images=96
