#!/usr/bin/env bash
# Puts a redis-server for the tests into the environment $1, without root.
set -euo pipefail
venv=$(cd "$1" && pwd)
home=$venv/redis

if found=$(command -v redis-server); then
  ln -sf "$found" "$venv/bin/redis-server"
elif command -v apt-get >/dev/null; then
  # With lists and a cache of its own, apt downloads for any user.
  mkdir -p "$home/lists/partial" "$home/cache/archives/partial"
  apt=(apt-get -qq -o "Dir::State::Lists=$home/lists" -o "Dir::Cache=$home/cache" -o Debug::NoLocking=1
    -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends redis-server redis-tools
  for package in "$home"/cache/archives/*.deb; do dpkg-deb --extract "$package" "$home"; done
  rm -r "$home/lists" "$home/cache"
  libraries=$(echo "$home"/usr/lib/*-linux-gnu*)
  printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$libraries" "$home/usr/bin/redis-server" \
    >"$venv/bin/redis-server"
  chmod +x "$venv/bin/redis-server"
elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
  "$conda" create --quiet --yes --prefix "$home" --override-channels --channel conda-forge redis-server
  ln -sf "$home/bin/redis-server" "$venv/bin/redis-server"
else
  echo "The tests need redis-server. Install it with your package manager, or install micromamba." >&2
  exit 1
fi
"$venv/bin/redis-server" --version
