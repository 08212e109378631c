#!/usr/bin/env bash
# Sets up and runs the tests. Further arguments go to pytest.
#   (default)  needs neither torch nor a model download
#   --ci       adds ruff, mypy, import layers, the oracles and the learning runs
#   --full     adds the slow tests: a long run, and the quick start from a wheel and from a git URL
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
  --full) shift; extras=test,lint,oracles; select= ;;
  --ci) shift; extras=test,lint,oracles; select="not slow" ;;
  *) extras=test; select="not (oracle or learning or slow)" ;;
esac
scripts/setup.sh "$extras"
export PATH=$PWD/.venv/bin:$PATH

if [[ $extras == *lint* ]]; then
  ruff check .
  ruff format --check .
  mypy
  lint-imports
fi
exec pytest -q -n auto --maxprocesses=4 --dist=worksteal -m "$select" "$@"
