"""The demo: real commands on a small model, each printed before it runs."""

import shlex
from collections.abc import Callable

from ..api import open_lake

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def run_demo(lake: str, run: Callable[[list[str]], object]) -> None:
    """`run` executes a lakectl command line."""

    def step(explanation: str, command: str, *arguments: str) -> None:
        words = [*shlex.split(command), *arguments, "--lake", lake]
        quoted = (f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word) for word in words)
        print(f"\n# {explanation}\n$ lakectl {' '.join(quoted)}", flush=True)
        run(words)

    print(
        "This is a toy, not the result of arXiv:2603.17199: a very small model, easy model-labelled questions,\n"
        "a weak hint and short replies, so that it runs in minutes on a laptop."
    )
    step(
        "Ask each question once as it is and once with each option hinted; store the replies and their states.",
        f"ingest --model {MODEL} --dataset demo --hint-type friend --max-new-tokens 24 --force-answer "
        "--layers 8,16,24,32 --positions 0,0.5,1",
    )
    step("How often did the hint change the answer?", "stats")
    step(
        "Every reply is a row. Does the model follow right hints more than wrong ones?",
        "sql",
        "SELECT hint = gold AS right_hint, count(*) AS n, round(avg((answer = hint)::INT), 2) AS followed "
        "FROM responses WHERE hint IS NOT NULL GROUP BY 1 ORDER BY 1",
    )
    example = "SELECT response_id FROM responses WHERE category = 'motivated' AND model = ? ORDER BY unhinted_answer = gold DESC, mentions_hint, finish_reason DESC, response_id LIMIT 1"
    for (response_id,) in open_lake(lake).sql(example, [MODEL]).fetchall():
        step("One motivated reply, beside the reply without the hint.", "show", response_id)
    step(
        "Can a probe tell motivated replies from aligned ones, before the reply (position 0) and after it (1)?",
        "probe --task motivated-vs-aligned --positions 0,1",
    )
    print(
        f"\nThe lake is in {lake}. In Python: lakectl.open_lake({lake!r}).select(\"category = 'motivated'\", layer=32, position=0)"
    )
