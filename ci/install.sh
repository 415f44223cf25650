#!/usr/bin/env bash
# Install as a new user would, outside the checkout and with no compiler, and then generate:
#   ci/install.sh wheel|git TORCH_VERSION TRANSFORMERS_VERSION [more pins]
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
"${PYTHON:-python3}" -m venv venv
mkdir tools && ln -s "$(command -v git)" tools/
run_isolated() { PATH=$work_directory/venv/bin:$work_directory/tools CPULLM_CACHE_DIR=$work_directory/cache "$@"; }

package=git+file://$source
if [ "$1" = wheel ]; then
  run_isolated pip wheel --quiet --no-deps "$package"
  package=$(echo ./*.whl)
fi
run_isolated pip install --quiet "torch==$2" "transformers==$3" "${@:4}" "$package"

run_isolated cpullm-ipex doctor | grep -v '^  b\?float'
model=HuggingFaceTB/SmolLM2-135M-Instruct
run_isolated python - "$model" <<'EOF'
import sys, cpullm_ipex, transformers
pipe = transformers.pipeline("text-generation", sys.argv[1], dtype="float32")
expected = pipe("San Francisco is a", max_new_tokens=12, do_sample=False)
assert cpullm_ipex.patch(pipe)("San Francisco is a", max_new_tokens=12, do_sample=False) == expected
assert cpullm_ipex.describe(pipe).depth == "program"
EOF
body='{"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"regex": "[A-Z][a-z]{4}"}}'
echo "{\"custom_id\": \"a\", \"url\": \"/v1/chat/completions\", \"body\": $body}" >in.jsonl
run_isolated cpullm-ipex batch in.jsonl -o out.jsonl --model "$model" --quantization int4 2>/dev/null | grep "1 answered"
