#!/usr/bin/env bash
# Checks format, lint, types and the direction of includes. Run scripts/test.sh first: clang-tidy reads its build.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh

need_packages git clang-format-19 clang-tidy-22 libclang-rt-22-dev
need_python "ruff==0.17.8" "mypy==2.5.0"

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

files '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format-19 --dry-run --Werror
ruff check .
ruff format --check .
mypy python scripts src/text/chat
python scripts/check_includes.py
# The kernels are checked as their host build compiles them, since clang-tidy cannot read nvcc's flags.
python scripts/tidy.py build
