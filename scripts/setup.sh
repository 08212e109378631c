#!/usr/bin/env bash
# Makes .venv and installs rljax in it, with the extras named in the first argument (a,b). Further
# arguments go to pip. Nothing is done if the same was installed before.
# PYTHON chooses the interpreter, VENV another folder, and MINOR the oldest Python 3.MINOR to take.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv} minor=${MINOR:-11}

recent() { "$1" -c "import sys; sys.exit(sys.version_info < (3, $minor))" 2>/dev/null; }

if [[ ! -x $venv/bin/pip ]]; then
  found=
  others=("${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-9]*/bin/python)
  for python in ${PYTHON:-python3 python python3.1{1,2,3,4}} "${others[@]}"; do
    if recent "$python"; then found=$python; break; fi
  done
  if [[ -z $found || (-n ${PYTHON:-} && $found != "$PYTHON") ]]; then
    echo "$venv needs Python 3.$minor or newer; put one on PATH, or set PYTHON to one" >&2
    exit 1
  fi
  "$found" -m venv "$venv"
fi

extras=${1:-}
stamp=$venv/installed-$({ echo "$*"; cat setup.py requirements.txt; } | cksum | cut -d' ' -f1)
if [[ ! -e $stamp ]]; then
  echo "Installing rljax${extras:+[$extras]} in $venv" >&2
  "$venv/bin/python" -m pip install --quiet --upgrade pip >&2
  "$venv/bin/python" -m pip install --quiet --editable ".${extras:+[$extras]}" "${@:2}" >&2
  touch "$stamp"
fi
