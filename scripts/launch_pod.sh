#!/usr/bin/env bash
# Runs `rljax train` on every host of a Cloud TPU pod, where rljax[tpu] must be installed.
# RLJAX is the command's path there, absolute or from the home folder, if it is not on the PATH.
set -euo pipefail
if [[ $# -lt 3 || $1 == -* || $2 == -* ]]; then
  echo "usage: $0 TPU_NAME ZONE --config=C --workdir=gs://BUCKET/FOLDER [FLAG ...]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2
# A shell on each host reads the command again, so every word is quoted for it.
words=$(printf ' %q' "${RLJAX:-rljax}" train --cluster=tpu "$@")
# ssh starts no login shell, so the folder that pip installs commands in is not on the PATH.
exec gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
  --command="PATH=\$PATH:\$HOME/.local/bin; exec$words"
