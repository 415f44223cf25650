#!/usr/bin/env bash
# Create a virtual environment and install this package in it: setup.sh VENV_DIRECTORY [EXTRAS].
# PYTHON names the interpreter; IPEX_PYTHON does when EXTRAS includes ipex.
set -euo pipefail
venv=${1:-.venv}
extras=${2:-}

fail() {
  echo "$1" >&2
  exit 1
}

if [[ ,$extras, == *,ipex,* ]]; then
  version=3.13 comparison="==" variable=IPEX_PYTHON
  requirement="IPEX 2.8 requires Python 3.13 and torch 2.8"
else
  version=$(<.python-version) comparison=">=" variable=PYTHON
  requirement="cpullm_ipex requires Python 3.13 or later"
fi

# Print the path of interpreter $1, or fail if its version is unsupported. PYENV_VERSION lets a pyenv
# shim resolve a version that is installed but not selected.
get_supported_executable() {
  local code="import sys; assert sys.version_info[:2] $comparison (3, 13); print(sys.executable)"
  "$1" -c "$code" 2>/dev/null || PYENV_VERSION=$version "$1" -c "$code" 2>/dev/null
}

find_interpreter() {
  if [ -n "${!variable:-}" ]; then
    get_supported_executable "${!variable}"
  else
    get_supported_executable "python$version" || get_supported_executable python3 ||
      uv python find --system --no-project "$version" 2>/dev/null
  fi
}

if [ -e "$venv/pyvenv.cfg" ]; then
  get_supported_executable "$venv/bin/python" >/dev/null ||
    fail "$requirement, but $venv was created with another version. Delete $venv and run this again."
else
  python=$(find_interpreter) ||
    fail "$requirement. Found no such interpreter: set $variable=/path/to/python$version."
  echo "Creating $venv with $("$python" --version)."
  "$python" -m venv "$venv"
fi

echo "Installing uv."
"$venv/bin/python" -m pip install --quiet --quiet --upgrade uv
# uv does not read pip's configuration, where a mirror is usually set.
if index_url=${PIP_INDEX_URL:-$("$venv/bin/python" -m pip config get global.index-url 2>/dev/null)}; then
  export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index_url}
fi
install=("$venv/bin/uv" pip install --python "$venv/bin/python" --system-certs --upgrade)
# Where bytecode cannot be written later, each start would compile torch and transformers again.
install+=(--compile-bytecode --editable ".${extras:+[$extras]}")

# On Linux the default build of torch includes several gigabytes of CUDA libraries.
if UV_HTTP_RETRIES=0 "${install[@]}" --torch-backend cpu --dry-run &>/dev/null; then
  install+=(--torch-backend cpu)
else
  echo "No CPU-only build of torch is reachable; installing the default build, which also runs on a CPU."
fi
"${install[@]}"
