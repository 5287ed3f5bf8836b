#!/usr/bin/env bash
# Runs a command in the project's virtual environment, which it creates or updates first.
#
#   launch/local.sh python -m sevjax.main --config=configs/bnn_densenet.py
#   launch/local.sh pytest -n 2
#
# uv finds or downloads the interpreter that .python-version names, whatever `python3` is.
# SEVJAX_EXTRAS adds "cuda", "cuda12" or "tpu". SEVJAX_VENV sets the environment's directory.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=${SEVJAX_VENV:-$root/.venv}
project="${root}[test,lint${SEVJAX_EXTRAS:+,$SEVJAX_EXTRAS}]"
python_version=$(<"$root/.python-version")
expected_signature="$project $python_version $(cksum <"$root/pyproject.toml")"

if [[ $(cat "$venv/.installed" 2>/dev/null) != "$expected_signature" ]]; then
  echo "Installing sevjax into $venv" >&2
  uv=$("$root/launch/find_uv.sh")
  if [[ $("$venv/bin/python" --version 2>/dev/null) != "Python $python_version."* ]]; then
    # Replaces an environment of another Python version, but only one that this script created.
    [[ ! -f $venv/.installed ]] || rm -rf "$venv"
    "$uv" venv --quiet --python "$python_version" "$venv"
  fi
  "$uv" pip install --quiet --python "$venv/bin/python" --editable "$project" pip
  echo "$expected_signature" >"$venv/.installed"
fi
PATH="$venv/bin:$PATH" exec "$@"
