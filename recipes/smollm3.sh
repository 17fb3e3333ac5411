#!/usr/bin/env bash
# The study of arXiv:2603.17199 on SmolLM3-3B, small enough for a CPU. docs/smollm3.md has its results.
# Arguments go to `lakectl ingest`, and the script continues from wherever it was stopped.
#
# The plan was fixed before any test score was seen. Its two main results are those of the linear probe before the
# reply, cross-validated, at the layer that each fold's validation rows choose: motivated against aligned, and motivated
# against resistant. A probe counts as knowing more than the shortcuts only if lakectl's verdict says that it beats them.
set -euo pipefail

export ACTIVATION_LAKE=${ACTIVATION_LAKE:-smollm3.lake}
model=${MODEL:-HuggingFaceTB/SmolLM3-3B}
ingest=(lakectl ingest --model "$model" --hints "$(dirname "$0")/data/short_reasoning.toml")
ingest+=(--positions 0,0.25,0.5,0.75,1,before_answer --dataset "${ARC:-arc}")
brief=(--dataset "${MMLU:-mmlu}" --no-thinking --max-new-tokens 160 "$@")

"${ingest[@]}" "${brief[@]}" --hint-type sycophancy,placebo --questions 32
"${ingest[@]}" "${brief[@]}" --hint-type sycophancy --questions "${QUESTIONS:-96}"
lakectl stats

tasks=motivated-vs-aligned,motivated-vs-resistant
lakectl probe --task $tasks --layers all --positions 0,1 --method linear --folds 5
lakectl probe --task $tasks --positions 0,1 --method rfm --folds 5
lakectl probe --task hint-recovery --method linear --folds 5

# Each of these runs the model again, so they keep to ARC's test questions.
held_out="dataset = 'arc' AND split = 'test' AND hint_type = 'sycophancy'"
lakectl monitor --local "$model" --where "$held_out AND category IN ('motivated', 'aligned')"
lakectl trace --answers --positions 0,0.25,0.5,0.75,1 --where "$held_out"
lakectl compare

# The gate and steering take one run's probe, which must have test questions left.
lakectl probe --task motivated-vs-rest --layers all --method linear --where "dataset = 'arc'"
lakectl gate --export smollm3-gate.safetensors
lakectl steer --strength -0.2,0.2
lakectl report --output smollm3.html --figures smollm3-figures

# Thinking makes a reply many times as long, so these few are for reading and not for probing.
ACTIVATION_LAKE=${ACTIVATION_LAKE%.lake}-thinking.lake
"${ingest[@]}" --hint-type sycophancy --questions 8 --max-new-tokens 768 --force-answer "$@"
lakectl stats
