#!/usr/bin/env bash
# Unpack DeepSpeed releases into .releases/VERSION; put one on PYTHONPATH to use it.
set -euo pipefail
cd "$(dirname "$0")/.."
for version in "$@"; do
  target=".releases/$version"
  [ -d "$target/deepspeed" ] && continue
  mkdir -p .releases
  # Unpacked aside, so that an interrupted download is never taken for a release.
  partial=$(mktemp -d ".releases/partial.XXXXXX")
  .venv/bin/uv pip install --quiet --python .venv/bin/python --no-deps --target "$partial" "deepspeed==$version"
  mv -T "$partial" "$target"
done
