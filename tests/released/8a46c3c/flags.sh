#!/usr/bin/env bash
# Written against the flags of 8a46c3c, and never to be updated: flags.sh MODEL PROMPT_IDS.
# It uses each of them, and prints the results of three greedy jobs.
set -euo pipefail
model=$1
ranks=(mpirun -q --allow-run-as-root --oversubscribe -n)
device=(--device cpu --dtype fp32 --kv-dtype fp32 --quantize none --threads 1 --deterministic)
echo "{\"custom_id\": \"a\", \"prompt\": $2}" > requests.jsonl

lockstep convert --ckpt-dir "$model" --output-dir shards --n-inference-gpus 2 --dtype fp32 --tokenizer "$model" --overwrite
lockstep convert --ckpt-dir "$model" --output-dir small --quantize int8
lockstep tune --model shards --tp 2 --max-batch 1 --step-tokens 1 --output profile.json "${device[@]}"
lockstep doctor --model shards --gpus 2 --gpu-memory 24G --gpu-bandwidth 900 --gpu-tflops 100 >&2
lockstep bench --preset mamba-130m --layers 1 --batch 1 --prompt-len 2 --gen-len 2 --requests 1 --repeats 1 --json \
  --device cpu > bench.json
lockstep generate --model small --prompt "the tide" --beam-width 2 --length-penalty 0.5 --echo --stop "###" \
  --stop-token-ids 13,198 --bad-words tide --no-repeat-ngram-size 3 --device cpu >&2

greedy=(--input requests.jsonl --max-tokens 12 --temperature 0 --ignore-eos "${device[@]}")
"${ranks[@]}" 2 lockstep generate --model shards --tp 2 "${greedy[@]}" --output first.jsonl --overwrite \
  --gemm-profile profile.json --summary summary.json --progress lines --watchdog 100 --memory-limit 1G
"${ranks[@]}" 4 lockstep generate --model "$model" --pp 2 --dp 2 "${greedy[@]}" --output second.jsonl --resume \
  --max-batch 2 --step-tokens 4 --no-prefix-reuse --fixed-batches
cat first.jsonl second.jsonl
lockstep generate --model "$model" --tokenizer "$model" "${greedy[@]}" --n 1 --min-tokens 1 --top-k 5 --top-p 0.9 \
  --min-p 0.1 --seed 1 --repetition-penalty 1 --presence-penalty 0 --frequency-penalty 0 --logit-bias '{"13": 0}' \
  --logprobs 1 --prompt-logprobs 1
