#!/usr/bin/env bash
# Makes .venv and installs rljax in it, with the extras named in the first argument (a,b).
# PYTHON chooses the interpreter. Nothing is done if the same was installed before.
set -euo pipefail
cd "$(dirname "$0")/.."

recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

if [[ ! -x .venv/bin/pip ]]; then
  found=
  for python in ${PYTHON:-python3 python python3.14 python3.13 python3.12 python3.11}; do
    if recent "$python"; then found=$python; break; fi
  done
  if [[ -z $found ]]; then
    echo "rljax needs Python 3.11 or newer; set PYTHON to one" >&2
    exit 1
  fi
  "$found" -m venv .venv
fi

extras=${1:-}
stamp=.venv/installed-$({ echo "$extras"; cat setup.py requirements.txt; } | cksum | cut -d' ' -f1)
if [[ ! -e $stamp ]]; then
  echo "Installing rljax${extras:+[$extras]} in .venv" >&2
  .venv/bin/python -m pip install --quiet --upgrade pip >&2
  .venv/bin/python -m pip install --quiet --editable ".${extras:+[$extras]}" >&2
  touch "$stamp"
fi
