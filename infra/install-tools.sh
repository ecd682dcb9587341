#!/bin/sh
# Installs the programs that tests/deploy needs into .cache/tools, from conda-forge. Safe to repeat.
set -eu

packages="actionlint=1.7.12 docker-compose=5.5.1 etcd=3.4.16 kubernetes-client=1.34.3 kubernetes-helm=4.2.0
kubernetes-server=1.34.3 prometheus=2.34.0 shellcheck=0.11.0"
tools="$(cd "$(dirname "$0")/.." && pwd)/.cache/tools"

if [ "$(cat "$tools/installed" 2>/dev/null)" = "$packages" ]; then
  exit 0
fi
if ! command -v micromamba >/dev/null; then
  echo "micromamba is not on PATH, so nothing was installed. See https://mamba.readthedocs.io for how to get it." >&2
  exit 1
fi

rm -rf "$tools"
# shellcheck disable=SC2086 # One argument for each package.
micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge $packages
echo "$packages" >"$tools/installed"
