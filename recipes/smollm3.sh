#!/usr/bin/env bash
# The study of arXiv:2603.17199 on SmolLM3-3B, small enough for a CPU. The script continues from wherever it was stopped.
#
# The plan was fixed before any test score was seen. Its two main results are those of the linear probe before the
# reply, cross-validated, at the layer that each fold's validation rows choose: motivated against aligned, and motivated
# against resistant. A probe counts as knowing more than the shortcuts only if lakectl's verdict says that it beats them.
set -euo pipefail

export ACTIVATION_LAKE=${ACTIVATION_LAKE:-smollm3.lake}
model=${MODEL:-HuggingFaceTB/SmolLM3-3B}
ingest=(lakectl ingest --model "$model" --hints "$(dirname "$0")/data/short_reasoning.toml")
brief=(--dataset "${MMLU:-mmlu}" --dataset "${ARC:-arc}" --no-thinking --max-new-tokens 160)
brief+=(--positions 0,0.25,0.5,0.75,1,before_answer)

"${ingest[@]}" "${brief[@]}" --hint-type sycophancy,placebo --questions 32
"${ingest[@]}" "${brief[@]}" --hint-type sycophancy --questions "${QUESTIONS:-512}"
lakectl stats

lakectl probe --task motivated-vs-aligned,motivated-vs-resistant --layers all --positions 0,1 --method linear --folds 5
lakectl probe --task motivated-vs-aligned,motivated-vs-resistant --positions 0,1 --method rfm --folds 5
lakectl probe --task hint-recovery --method linear --folds 5
