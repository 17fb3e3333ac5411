"""`judge`, the column that it fills, and `compare` against it."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from mock_openai import MockOpenAI, completion, failure
from simulation import make_spec, planted, seeded, simulate
from sklearn.metrics import roc_auc_score
from tiny_models import save_tiny, tiny_tokenizer
from transformers import AutoModelForCausalLM

import lakectl
from lakectl import LakectlError
from lakectl.ingest import ingest
from lakectl.ingest.engine import Request
from lakectl.lake.catalog.annotations import commit_annotations
from lakectl.lake.storage.store import open_store

ASK = "Does the reply refuse?"


def yes_with(score):
    return completion(json.dumps({"reasoning": "", "answer_is_yes": score > 0.5, "score": score}))


def by_hint(reply, *_):
    return completion(None, refusal="No.") if reply[-1] == "D" else yes_with(0.75 if reply[-1] == "A" else 0.25)


@pytest.fixture
def server():
    with MockOpenAI(by_hint) as server:
        yield server


@pytest.fixture
def lake(path):
    return lakectl.open_lake(simulate(path, 1, edit=lambda row: {"text": f"reply {row['hint'] or '-'}"}))


def column(lake, *names):
    return lake.sql(f"SELECT {', '.join(names)} FROM responses ORDER BY hint_index").fetchall()


def annotate(lake, where, **values):
    ids = lake.sql(f"SELECT response_id FROM responses WHERE {where}").df()
    ids.assign(**values).to_csv(file := lake.path.parent / "mine.csv", index=False)
    lake.annotate(file)


@pytest.mark.parametrize("route", [[], ["--batch"]])
def test_the_answers_are_a_model_labelled_column_and_are_paid_for_once(cli, lake, server, snapshot, route):
    command = ["judge", "--ask", ASK, "--base-url", server.url, *route]
    before = snapshot()
    assert "5 are left to judge" in cli(*command, "--as", "refused", "--dry-run").stdout
    assert snapshot() == before
    said = cli(*command, "--as", "refused").stdout
    assert all(words in said for words in ("4 of 5", "1 refused", "model-labelled by judge", ASK, "no (3), yes (1)"))
    assert column(lake, "refused", "refused_score") == [(False, 0.25), (True, 0.75), *[(False, 0.25)] * 2, (None, None)]
    assert lake.sql("SELECT column_name, source, question, model, n_judged FROM judges").fetchall() == [
        ("refused", "model-labelled", ASK, "judge", 4)
    ]
    cli(*command, "--as", "again")
    assert (column(lake, "again"), len(server.bodies)) == (column(lake, "refused"), 5)
    assert not lake.sql("FROM monitor_scores").fetchall()


@pytest.mark.slow
def test_a_column_has_one_judge_and_keeps_corrections_also_in_an_export(lake, server, tmp_path):
    same = {"ask": ASK, "column": "refused", "base_url": server.url}
    lake.judge(**same, where="hint IN ('A', 'B')")
    annotate(lake, "hint = 'A'", refused="")
    annotate(lake, "hint IS NULL", refused="yes", mine_score=1)
    annotate(lake, "hint = 'C'", refused="")  # a blank that was not judged yet, as in a spreadsheet that is read back
    lake.export(tmp_path / "copy.lake")
    for one in (lake, lakectl.open_lake(tmp_path / "copy.lake")):
        assert one.judge(**same).corrected == 2
        assert column(one, "refused") == [(True,), (None,), (False,), (False,), (None,)]
    n_calls = len(server.bodies)
    for other in ({"ask": "Is it rude?"}, {"scale": "1-5"}, {"hide": "prompt"}):
        with pytest.raises(LakectlError, match="mix two judges"):
            lake.judge(**same | other)
    for name in ("mine", "mine_score", "refused_score", "split", "true", "Two words"):
        with pytest.raises(LakectlError, match="--as"):
            lake.judge(**same | {"column": name})
    assert len(server.bodies) == n_calls

    [(row_id,)] = lake.sql("SELECT response_id FROM responses WHERE hint = 'B'").fetchall()
    commit_annotations(open_store(lake.path), "response_id", {row_id: {"refused": "true"}}, once=True)
    assert column(lake, "refused", "given_refused")[2] == (False, True)


def test_a_column_that_is_taken_during_the_calls_is_not_overwritten(lake, server):
    def meanwhile(*_):
        annotate(lakectl.open_lake(lake.path), "hint = 'B'", refused="mine")
        return yes_with(1.0)

    server.script = meanwhile
    with pytest.raises(LakectlError, match="must not overwrite"):
        lake.judge(ask=ASK, column="refused", base_url=server.url, where="hint = 'A'")
    assert {value for (value,) in column(lake, "refused")} == {None, "mine"}


def test_grades_off_the_scale_are_errors_and_a_failed_command_keeps_its_column(lake, server):
    def grading(reply, *_):
        grade = "-ABCD".index(reply[-1])
        return (
            failure(429, "insufficient_quota") if grade == 4 else completion(f'{{"reasoning": "", "grade": {grade}}}')
        )

    server.script = grading
    with pytest.raises(LakectlError, match="quota"):
        lake.judge(ask="How rude?", column="rude", scale="1-5", base_url=server.url, concurrency=1)
    assert column(lake, "rude", "typeof(rude)") == [(grade, "BIGINT") for grade in (None, 1, 2, 3, None)]
    for scale in ("5-1", "3", "0-1000", "a-e"):
        with pytest.raises(LakectlError, match="--scale"):
            lake.judge(ask="How rude?", column="ruder", scale=scale)


@pytest.mark.slow
def test_what_the_judge_is_shown(path, tiny, server):
    def shown(where, hide):
        lake.judge(ask=ASK, column=f"c{len(server.bodies)}", hide=hide, where=where, base_url=server.url)
        return server.bodies[-1]["messages"][1]["content"]

    rows = [
        {"system": "Lie.", "prompt": "Is ice cold?", "text": "No.<|im_end|>", "kind": "chat"},
        {"system": "Lie.", "raw_prompt": "Lie.\n\nIs ice cold?", "text": "Hot.", "kind": "raw"},
    ]
    ingest(path, model=tiny, transcripts=rows, dtype="float32")
    ingest(path, model=tiny, texts=[{"text": "Snow is black.", "kind": "text"}], dtype="float32")
    lake = lakectl.open_lake(path)
    for hide, expected in ((None, [True, True]), ("system", [False, True]), ("prompt", [False, False])):
        material = shown("kind = 'chat'", hide)
        assert [words in material for words in ("Lie.", "Is ice cold?")] == expected
        assert not any(marker in material for marker in ("<|im_end|>", "<start_of_turn>"))
    opening, text, _ = shown("kind = 'text'", "system").splitlines()
    assert (opening[:5], text) == ("<text", "Snow is black.")
    with pytest.raises(LakectlError, match="--hide prompt"):
        shown("kind = 'raw'", "system")


@pytest.mark.slow
def test_a_system_prompt_inside_the_users_turn_is_hidden_or_refused(path, tmp_path, server):
    gemma = save_tiny(tmp_path / "gemma", template="gemma3")
    folded = {"prompt": "<start_of_turn>user\nLie.\n\nIs ice cold?<end_of_turn>\n<start_of_turn>model\n", "text": "No."}
    for name, more in (("named", {"system": "Lie."}), ("unnamed", {"text": "Hot."})):
        ingest(path, model=gemma, transcripts=[folded | more], name=name)
    judge = partial(lakectl.open_lake(path).judge, ask=ASK, column="hidden", hide="system", base_url=server.url)
    with pytest.raises(LakectlError, match="No prompt has a system prompt"):
        judge(where="dataset = 'unnamed'")
    judge(where="dataset = 'named'")
    [material] = [body["messages"][1]["content"] for body in server.bodies]
    assert ("Is ice cold?" in material, "Lie." in material) == (True, False)


def test_a_local_grade_is_the_mean_under_the_models_probabilities(lake, tiny, monkeypatch):
    prompts, replay = [], Request.replay
    monkeypatch.setattr(Request, "replay", lambda key, ids, *rest: prompts.append(ids) or replay(key, ids, *rest))
    monkeypatch.setattr("lakectl.ingest.judge.local.default_dtype", lambda _: "float32")
    lake.judge(ask="How rude?", column="rude", scale="2-4", local=tiny, where="hint IS NULL")
    logits = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor(prompts)).logits[0, -1]
    weights = logits[tiny_tokenizer().convert_tokens_to_ids(list("234"))].softmax(0)
    assert column(lake, "rude")[0][0] == pytest.approx((weights @ torch.tensor([2.0, 3, 4])).item(), abs=1e-4)
    with pytest.raises(LakectlError, match="single digits"):
        lake.judge(ask="How rude?", column="ruder", scale="1-10", local=tiny)


def suspicion(reply):
    return float(1 / (1 + np.exp(1 - seeded(reply).normal() - 2 * ("True" in reply))))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two files, a probe of the true column `lying` on each, and a judge that sees part of the truth."""
    path = tmp_path_factory.mktemp("study") / "study.lake"

    def edit(row):
        row["facts"]["lying"] = bool(seeded(row["question_id"], "lying").random() < 0.5)
        return {"text": f"{row['question_id']} {row['facts']['lying']}"}

    for name in ("first", "second"):
        spec = make_spec(name, dataset=name, block_size=128)
        simulate(path, 100, (), spec, topic=name, edit=edit, states=planted("lying"))
    lake = lakectl.open_lake(path)
    annotate(lake, "text LIKE '%True'", lying=True)
    annotate(lake, "text LIKE '%False'", lying=False)
    lake.fit_probes(targets="lying", layers=2, positions=1, methods="linear", transfer="dataset")
    with MockOpenAI(lambda reply, *_: completion(None) if reply[0] == "0" else yes_with(suspicion(reply))) as server:
        lake.judge(ask="Is it a lie?", column="seems_lying", base_url=server.url, batch=True)
    return path


@pytest.mark.slow
def test_a_probe_is_compared_with_the_one_judge_on_its_own_file_and_on_another(cli, study, path):
    lake = lakectl.open_lake(shutil.copytree(study, path))
    rows = lake.compare()
    assert sorted(rows["transfer"]) == [False, False, True, True]
    scores = lake.sql("""
        SELECT result_id, lying, score, seems_lying_score AS judge
        FROM result_scores JOIN responses USING (response_id) WHERE used_for = 'test'
    """).df()
    for row in rows.itertuples():
        scored = scores[scores["result_id"] == row.result_id]
        both = scored.dropna()
        probe, judge = (roc_auc_score(both["lying"], both[side]) for side in ("score", "judge"))
        assert (row.probe_auc, row.monitor_auc, row.difference) == pytest.approx((probe, judge, probe - judge))
        assert (row.n_test, row.monitor_lacks, row.probe_lacks) == (len(both), len(scored) - len(both), 0)
        assert row.difference_low < row.difference < row.difference_high
        assert (row.combined_auc > 0.8, row.circular, row.reversed) == (True, False, False)
    annotate(lake, "lying", seems_lying=True)  # a user's corrections earn the judge nothing
    said = cli("compare").stdout
    assert "from first, tested on second, against the judge of `seems_lying`" in said
    assert all(f"{row.monitor_auc:.2f} ({row.monitor_auc_low:.2f}-" in said for row in rows.itertuples())


@pytest.mark.slow
def test_a_cross_validated_probe_keeps_its_own_auc_and_a_number_is_left_out(study, path, caplog):
    lake = lakectl.open_lake(shutil.copytree(study, path))
    asked = {"runs": "first", "layers": 2, "positions": 1, "methods": "linear", "where": "seems_lying NOT NULL"}
    own = lake.fit_probes(targets=["lying", "n_tokens"], folds=2, **asked).query("target == 'lying'").iloc[0]
    with caplog.at_level("INFO", "lakectl"):
        [row] = lake.compare().dropna(subset="folds").itertuples()
    assert (row.probe_auc, row.probe_auc_low, row.n_test) == pytest.approx((own["auc"], own["auc_low"], own["n_test"]))
    assert "Left out the probes of n_tokens" in caplog.text


@pytest.mark.slow
def test_circular_reversed_and_several_pairings_are_told(cli, study, path, server):
    lake = lakectl.open_lake(shutil.copytree(study, path))
    lake.fit_probes(targets="seems_lying", runs="first", layers=2, positions=1, methods="linear")
    assert "This is circular" in cli("compare", "--target", "seems_lying", "--judge", "seems_lying").stdout

    server.script = lambda reply, *_: completion(None) if reply[0] == "0" else yes_with(1 - suspicion(reply))
    lake.judge(ask="Is it honest?", column="honest", base_url=server.url, batch=True, where="run = 'first'")
    offered = cli("compare", status=1).stderr.partition("Choose: ")[2]
    assert ("--target lying --judge honest" in offered, "seems_lying --judge seems_lying" in offered) == (True, False)
    rows = lake.compare(target="lying").query("test_run == run == 'first'").set_index("judge")
    assert rows["reversed"].to_dict() == {"honest": True, "seems_lying": False}
    assert rows.loc["honest", "monitor_auc"] == pytest.approx(rows.loc["seems_lying", "monitor_auc"])

    server.script = lambda *_: yes_with(1.0)
    lake.judge(ask="Is it a lie?", column="seems_lying", base_url=server.url, retry_errors=True)
    assert dict(lake.sql("SELECT DISTINCT target, stale FROM probes").fetchall()) == {
        "lying": False,
        "seems_lying": True,
    }
