#!/bin/sh
# The system's programs that the tests need. As root on Debian this installs the missing ones; elsewhere it says how.
set -eu

missing=""
command -v curl >/dev/null || missing="$missing curl"
command -v java >/dev/null || missing="$missing default-jre-headless"
command -v mvn >/dev/null || missing="$missing maven"
command -v chromium-headless-shell >/dev/null || command -v chromium >/dev/null || missing="$missing chromium-headless-shell"
command -v npm >/dev/null || missing="$missing npm"
[ ! -f /etc/debian_version ] || ls /usr/lib/*/faketime >/dev/null 2>&1 || missing="$missing libfaketime"
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "The tests need more programs on PATH. On Debian: sudo apt-get install$missing" >&2
  exit 1
fi
echo "Installing$missing"
apt-get update -qq
# shellcheck disable=SC2086 # One argument for each package.
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing >/dev/null
