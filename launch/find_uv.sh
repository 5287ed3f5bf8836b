#!/usr/bin/env bash
# Prints the path of uv. If PATH has none, it is installed into the user's cache directory.
set -euo pipefail
command -v uv && exit
directory=${XDG_CACHE_HOME:-$HOME/.cache}/sevjax-uv
if [[ ! -x $directory/bin/uv ]]; then
  # Inside the checkout, pyenv's `python3` would demand the version in .python-version.
  cd /
  if python3 -m pip --version >/dev/null 2>&1; then
    python3 -m pip install --quiet --upgrade --target "$directory" uv >&2
  else
    python3 -m venv "$directory" >&2
    "$directory/bin/pip" install --quiet uv >&2
  fi
fi
echo "$directory/bin/uv"
