#!/usr/bin/env bash
# Unpacks XGrammar's source release under .deps, where the build looks for it. Its wheel has no headers.
# Usage: scripts/fetch-xgrammar.sh [ARCHIVE], where ARCHIVE is that release, for a machine with no network.
set -euo pipefail
version=0.2.9
sha256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
archive=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
[[ ! -d .deps/xgrammar-$version ]] || exit 0

mkdir -p .deps
stage=$(mktemp -d .deps/stage.XXXXXX)
trap 'rm -rf "$stage"' EXIT
if [[ -z $archive ]]; then
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  # pip runs a source release's own code to read its metadata, so it gets the hash to check first.
  echo "xgrammar==$version --hash=sha256:$sha256" >"$stage/wanted.txt"
  .venv/bin/pip download --quiet --disable-pip-version-check --no-deps --no-binary xgrammar \
    --requirement "$stage/wanted.txt" --dest "$stage"
  archive=$stage/xgrammar-$version.tar.gz
fi
sha256sum --check --quiet <<<"$sha256  $archive"
tar -xzf "$archive" -C "$stage" --no-same-owner
mv "$stage/xgrammar-$version" .deps/
