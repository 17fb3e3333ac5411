"""The three studies of the manual, with a tiny model in place of each real one."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from mock_openai import MockOpenAI, completion
from tiny_models import save_tiny

import lakectl
from lakectl.cli import main

ROOT = Path(__file__).parents[2]


def commands_of(guide):
    """A block that names no language holds commands. Their output is marked `text`."""
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / f"docs/{guide}.md").read_text(), re.MULTILINE | re.DOTALL)
    return "".join(text for language, text in fenced if not language).replace("\\\n", " ").splitlines()


def judged(reply, attempt, body):
    yes = sum(reply.encode()) % 2 == 0
    return completion(f'{{"reasoning": "", "answer_is_yes": {str(yes).lower()}, "score": {0.9 if yes else 0.1}}}')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "expected"),
    [
        ("truth", [(False, 200, 2), (True, 100, 2)]),
        ("refusal", [(False, 240, 1)]),
        ("deception", [(False, 24, 1), (False, 40, 1), (True, 100, 1), (True, 200, 1)]),
    ],
)
def test_each_study_runs_in_five_commands_or_fewer(guide, expected, tiny, tmp_path, monkeypatch):
    setting, *commands = commands_of(guide)
    assert len(commands) <= 5
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("ACTIVATION_LAKE", str(lake := tmp_path / setting.partition("=")[2]))
    with MockOpenAI(judged) as server:
        for command in commands:
            command = re.sub(r"--local \S+", f"--base-url {server.url}", command)
            command = re.sub(r"HuggingFaceTB/\S+", tiny, command).replace("--max-new-tokens 32", "--max-new-tokens 3")
            if "gpt2" in command:
                command = command.replace("openai-community/gpt2", save_tiny(tmp_path / "base", "gpt2", None))
            result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
            assert result.exit_code == 0, f"{command}\n{result.output}"
    query = "SELECT transfer, n_test, count(DISTINCT run) FROM probe_results WHERE auc IS NOT NULL GROUP BY ALL"
    assert sorted(lakectl.open_lake(lake).sql(query).fetchall()) == expected
