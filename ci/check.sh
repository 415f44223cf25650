#!/usr/bin/env bash
# Lint, check types and imports, and test. Arguments after the environment's directory go to pytest.
set -euo pipefail
bin=${1:-.venv}/bin
unset PYTHONDONTWRITEBYTECODE # the tests start about a hundred interpreters

"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/mypy"
"$bin/lint-imports"
# Most of the time is one thread compiling or importing, so two workers run at once. Idle OpenMP threads
# must then sleep soon instead of spinning on the other worker's core.
GOMP_SPINCOUNT=2000 "$bin/pytest" --numprocesses 2 --dist loadgroup --no-loadscope-reorder "${@:2}"
