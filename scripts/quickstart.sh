#!/usr/bin/env bash
# Builds Lockstep, fetches a model, converts it, tunes its GEMMs and prints its text from mpirun. Then it asks
# a chat model a question: a small instruction-tuned one, or MODEL if that is given and has a chat template.
# Usage: scripts/quickstart.sh [MODEL [RANKS]], where MODEL is a hub name or a folder.
set -euo pipefail
model=${1:-openai-community/gpt2}
ranks=${2:-2}
[[ ! -d $model ]] || model=$(realpath "$model")
cd "$(dirname "$0")/.."
source scripts/setup.sh

need_packages "${BUILD_PACKAGES[@]}"
[[ -d $model ]] || need_python huggingface_hub
[[ -f build/CMakeCache.txt ]] || configure release -DLOCKSTEP_BUILD_TESTS=OFF
cmake --build build --target programs

converted=models/$(basename "$model")
mpirun=(mpirun -q -n "$ranks" --bind-to none --oversubscribe)
((EUID != 0)) || mpirun+=(--allow-run-as-root)

show_and_run() {
  echo "+$(printf ' %q' "$@")" >&2
  "$@"
}
show_and_run build/bin/lockstep convert --ckpt-dir "$model" --output-dir "$converted" --n-inference-gpus "$ranks" --overwrite
show_and_run build/bin/lockstep tune --model "$converted" --tp "$ranks" --step-tokens 16 --output "$converted.profile.json"
show_and_run "${mpirun[@]}" build/bin/lockstep generate --model "$converted" --gemm-profile "$converted.profile.json" \
  --echo --max-tokens 48 --temperature 0 --repetition-penalty 1.2 --prompt "The tides are caused by"

question=(--temperature 0 --max-tokens 200 --chat "In one sentence, why are there tides?")
if (($# == 0)); then
  show_and_run build/bin/lockstep generate --model HuggingFaceTB/SmolLM2-135M-Instruct "${question[@]}"
elif grep -qs '"chat_template"' "$converted/$ranks-gpu"/{tokenizer_config,chat_template}.json || [[ -f $converted/$ranks-gpu/chat_template.jinja ]]; then
  show_and_run "${mpirun[@]}" build/bin/lockstep generate --model "$converted" "${question[@]}"
fi
