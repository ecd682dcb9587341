#!/bin/sh
# Writes .env (or the file named) from .env.example, with new random secrets and readable by its owner alone.
# To a file that exists it adds only the secrets that it lacks, since a running deployment depends on the others.
set -eu

root="$(cd "$(dirname "$0")/.." && pwd)"
target="${1:-$root/.env}"
umask 077
[ -e "$target" ] || cat "$root/.env.example" >"$target"

added=""
for name in RUNBREAKER_OWNER_TOKEN RUNBREAKER_WEBHOOK_KEY CLICKHOUSE_PASSWORD KAFKA_PASSWORD KAFKA_SUBSCRIBER_PASSWORD; do
  # The line may begin with a byte-order mark, spaces or `export`.
  start="^([^#=]*[^#=A-Za-z0-9_])?${name}[[:space:]]*="
  if LC_ALL=C grep -Eq "${start}[[:space:]\"']*[^[:space:]\"']" "$target"; then continue; fi
  secret="$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"
  if LC_ALL=C grep -Eq "$start" "$target"; then
    LC_ALL=C sed -E "s/($start).*/\\1$secret/" "$target" >"$target.new"
  else
    printf '%s\n%s\n' "$(cat "$target")" "$name=$secret" >"$target.new"
  fi
  cat "$target.new" >"$target" # not mv, which would replace a symbolic link
  rm "$target.new"
  added="$added $name"
done
chmod 600 "$target"

if [ -z "$added" ]; then
  echo "$target exists and has every secret, so it was left as it is." >&2
  exit 1
fi
echo "Wrote to $target:$added. Your providers' keys go there too; RUNBREAKER_OWNER_TOKEN signs you in to the console."
