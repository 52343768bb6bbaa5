#!/usr/bin/env bash
# Puts a redis-server for the tests into the environment $1, without root; or a valkey-server, if $2 is valkey.
set -euo pipefail
venv=$(cd "$1" && pwd)
name=${2:-redis}
server=$name-server
home=$venv/$name

in_apt() {
  # With lists and a cache of its own, apt downloads for any user.
  own=(-o "Dir::State::Lists=$home/lists" -o "Dir::Cache=$home/cache" -o Debug::NoLocking=1
    -o "APT::Sandbox::User=$(id -un)")
  command -v apt-get >/dev/null && mkdir -p "$home/lists/partial" "$home/cache/archives/partial" &&
    apt-get -qq "${own[@]}" update && apt-cache "${own[@]}" show "$server" >/dev/null 2>&1
}

if found=$(command -v "$server"); then
  ln -sf "$found" "$venv/bin/$server"
elif in_apt; then
  apt-get -qq "${own[@]}" install --yes --download-only --reinstall --no-install-recommends "$server" "$name-tools"
  for package in "$home"/cache/archives/*.deb; do dpkg-deb --extract "$package" "$home"; done
  rm -r "$home/lists" "$home/cache"
  libraries=$(echo "$home"/usr/lib/*-linux-gnu*)
  printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$libraries" "$home/usr/bin/$server" \
    >"$venv/bin/$server"
  chmod +x "$venv/bin/$server"
elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
  rm -rf "$home"
  "$conda" create --quiet --yes --prefix "$home" --override-channels --channel conda-forge "$server"
  ln -sf "$home/bin/$server" "$venv/bin/$server"
else
  echo "The tests need $server. Install it with your package manager, or install micromamba." >&2
  exit 1
fi
"$venv/bin/$server" --version
