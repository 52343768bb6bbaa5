#!/usr/bin/env bash
# Puts an S3 server for the tests, SeaweedFS's weed, into the environment $1, without root.
set -euo pipefail
venv=$(cd "$1" && pwd)
home=$venv/seaweedfs

if found=$(command -v weed); then
  ln -sf "$found" "$venv/bin/weed"
elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
  rm -rf "$home"
  "$conda" create --quiet --yes --prefix "$home" --override-channels --channel conda-forge 'seaweedfs>=4.18,<5'
  ln -sf "$home/bin/weed" "$venv/bin/weed"
else
  echo "The tests of the S3 tier need SeaweedFS's weed, and are skipped. Install it, or install micromamba." >&2
  exit 1
fi
"$venv/bin/weed" version 2>&1 | sed -n 1p
