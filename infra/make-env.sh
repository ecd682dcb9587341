#!/bin/sh
# Writes .env (or the file named) from .env.example, with new random secrets and readable by its owner alone.
set -eu

root="$(cd "$(dirname "$0")/.." && pwd)"
target="${1:-$root/.env}"
if [ -e "$target" ]; then
  echo "$target exists and was left as it is: a running deployment may depend on its secrets." >&2
  exit 1
fi

random() { od -An -N32 -tx1 /dev/urandom | tr -d ' \n'; }

umask 077
sed -e "s/^RUNBREAKER_OWNER_TOKEN=/&$(random)/" \
  -e "s/^RUNBREAKER_WEBHOOK_KEY=/&$(random)/" \
  -e "s/^CLICKHOUSE_PASSWORD=/&$(random)/" "$root/.env.example" >"$target"
echo "Wrote $target. Add your providers' keys to it; its RUNBREAKER_OWNER_TOKEN signs you in to the console."
