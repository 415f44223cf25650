#!/usr/bin/env bash
# Patch and generate on emulated CPUs: qemu.sh VENV_DIRECTORY [CPU...]. Runs all CPUs by default.
# Needs qemu-user. The Arm CPUs also need micromamba, and 6 GB in VENV_DIRECTORY-aarch64.
set -euo pipefail
venv=$(realpath -s "${1:-.venv}")
cpus=("${@:2}")
((${#cpus[@]})) || cpus=(Nehalem EPYC-Rome neoverse-n1 neoverse-n1-no-dotprod)
arm_directory=$venv-aarch64
sysroot=$arm_directory/python/aarch64-conda-linux-gnu/sysroot
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset OPENBLAS_CORETYPE # it would name the real CPU

# Install an aarch64 Python and glibc from conda-forge, and the project's dependencies from PyPI.
install_arm_environment() {
  [ "$arm_directory/installed" -nt pyproject.toml ] && return
  local version
  version=$("$venv/bin/python" -c "import sysconfig; print(sysconfig.get_python_version())")
  rm -rf "$arm_directory"
  CONDA_OVERRIDE_GLIBC=2.34 micromamba create --yes --quiet --prefix "$arm_directory/python" \
    --platform linux-aarch64 --channel conda-forge "python=$version" "sysroot_linux-aarch64>=2.28"
  "$venv/bin/uv" pip install --quiet --system-certs --python "$venv/bin/python" \
    --python-platform aarch64-manylinux_2_28 --only-binary :all: --compile-bytecode \
    --target "$arm_directory/packages" --requirements pyproject.toml
  touch "$arm_directory/installed"
}

# torch crashes on the x86 host's /proc/cpuinfo. qemu prefers a file in the sysroot to the host's.
write_arm_cpuinfo() {
  local index
  mkdir -p "$sysroot/proc"
  for ((index = 0; index < $(nproc --all); index++)); do
    printf 'processor\t: %d\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\n' "$index"
    printf 'CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd0c\n'
    printf 'CPU revision\t: 0\n\n'
  done >"$sysroot/proc/cpuinfo"
}

# run_emulated EXPECTED_ISA EXPECTED_ATTENTION INTERPRETER_COMMAND...
run_emulated() {
  # Child processes must be emulated too, so the interpreter's name is a script.
  printf '#!/usr/bin/env bash\nexec %s"$@"\n' "$(printf '%q ' "${@:3}")" >"$scratch/python"
  chmod +x "$scratch/python"
  CPULLM_CACHE_DIR=$scratch/cache "$scratch/python" ci/emulated.py "$scratch/python" "$1" "$2" \
    2> >(grep -v -e "TCG doesn't support" -e "Can't open MIDR_EL1" >&2)
}

# run_arm EXPECTED_ISA
run_arm() {
  install_arm_environment
  write_arm_cpuinfo
  run_emulated "$1" jit qemu-aarch64 -cpu neoverse-n1 -L "$sysroot" \
    -E "LD_LIBRARY_PATH=$arm_directory/python/lib" -E "PYTHONPATH=$PWD/src:$arm_directory/packages" \
    "$arm_directory/python/bin/python"
}

for cpu in "${cpus[@]}"; do
  echo "Emulating $cpu."
  case $cpu in
    Nehalem) run_emulated none torch qemu-x86_64 -cpu "$cpu" "$venv/bin/python" ;;
    EPYC-Rome) run_emulated avx2 brgemm qemu-x86_64 -cpu "$cpu" "$venv/bin/python" ;;
    neoverse-n1) run_arm neon_dot ;;
    # On an Armv8.0 CPU, which would lack dotprod, this torch build's own bmm raises SIGILL.
    neoverse-n1-no-dotprod) CPULLM_MAX_ISA=neon run_arm neon ;;
    *) echo "Unknown CPU $cpu; choose Nehalem, EPYC-Rome, neoverse-n1 or neoverse-n1-no-dotprod." >&2 && exit 2 ;;
  esac
done
