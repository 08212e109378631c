#!/usr/bin/env bash
# Sets up, then trains the quick start in runs/quickstart. Arguments go to `rljax train`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/rljax" train --config=quickstart --workdir="$root/runs/quickstart" "$@"
