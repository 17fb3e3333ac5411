from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from shortcut_studies import STUDIES, judged
from simulation import make_questions, make_row, noise, seeded
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sweeps import OPTIONS, TASK, add_column, big, regrouped, split_of

import lakectl
from lakectl.probes.sweep import pipeline, ridge, shared_controls, texts
from lakectl.probes.sweep.evaluate import evaluate
from lakectl.probes.sweep.ridge import sparse_ridge
from lakectl.probes.sweep.tasks import TASKS
from lakectl.probes.sweep.texts import Tfidf
from lakectl.query.statistics.intervals import Scores


@pytest.mark.parametrize("control", ["hint_letter", "cot_length", "tfidf", "unhinted_states"])
def test_each_control_exposes_its_shortcut(path, control):
    def edit(row):
        motivated, easy = row["facts"]["motivated"], row["question_id"][5] < "8"
        return {
            "hint_letter": {"answer": row["hint"] or "A"},
            "cot_length": {"n_tokens": 10 + 50 * motivated},
            "tfidf": {"text": row["text"] + " perhaps" * motivated},
            # An easy question is answered A whatever the hint, and a hard one always takes another hint.
            "unhinted_states": {"answer": "A" if easy else row["hint"] or "E"},
        }[control]

    def states(spec, row):
        return noise(spec, row) + 5 * (row["hint"] is None and row["question_id"][5] < "8")

    gold_free = {"where": "gold IN ('A', 'B')"} if control == "hint_letter" else {}
    lake = lakectl.open_lake(big(path, 128, edit=edit, states=states))
    (result,) = lake.fit_probes(**TASK | {"positions": 1}, **gold_free).itertuples()
    aucs = dict(lake.sql("SELECT control, auc FROM probe_controls").fetchall())
    assert min(aucs[control], aucs["all_shortcuts"], result.control_auc) > 0.95
    assert not result.beats_control


@pytest.mark.slow
def test_hint_recovery_is_compared_with_guessing_the_final_answer(path):
    def states(spec, row):
        values = noise(spec, row)
        values[1, :, ord(row["hint"] or "E") - ord("A")] += 5
        return values

    lake = lakectl.open_lake(big(path, 128, states=states))
    results = lake.fit_probes(tasks="hint-recovery", positions=1, methods="rfm")
    (best,) = results[results.best_layer].itertuples()
    follows = "SELECT avg((answer = hint)::INT) FROM responses WHERE split = 'test'"
    assert (best.layer, best.accuracy > 0.95, best.beats_control) == (2, True, True)
    guess = "SELECT DISTINCT accuracy FROM probe_controls WHERE control = 'final_answer'"
    assert lake.sql(guess).fetchall() == [pytest.approx(lake.sql(follows).fetchall()[0])]


def test_knowing_only_the_answers_is_chance_among_the_matched_pairs_of_hint_recovery(path):
    def states(spec, row):
        values = np.zeros_like(noise(spec, row))
        for place, letter in enumerate([row["answer"], golds[row["question_id"]], unhinted[row["question_id"]]]):
            values[:, :, 4 * place + "ABCD".index(letter)] = 1
        return values

    golds = {question.question_id: question.gold for question in make_questions(100)}
    unhinted = {one.question_id: make_row(one, "none", None)["answer"] for one in make_questions(100)}
    lake = lakectl.open_lake(big(path, 100, states=states))
    (result,) = lake.fit_probes(tasks="hint-recovery", layers=2, positions=1, methods="linear").itertuples()
    assert (result.auc > 0.7, result.auc_matched, result.beats_control) == (True, 0.5, False)


@pytest.mark.parametrize("name", STUDIES)
def test_states_that_hold_only_shortcuts_do_not_beat_them(name):
    results = pd.DataFrame([judged(seed, STUDIES[name], 400) for seed in range(3)])
    assert results.auc.mean() > 0.6
    assert not results.beats.any()


def test_a_signal_beyond_the_shortcuts_beats_them_and_shows_among_matched_pairs():
    held = ["letter", "wrong", "interaction"]
    without, planted = (judged(0, held, 1000, signal) for signal in (0, 1.3))
    assert (without["beats"], planted["beats"]) == (False, True)
    assert without["auc_matched_low"] < 0.5 < without["auc_matched_high"] < planted["auc_matched_low"]


@pytest.mark.slow
def test_a_pooled_probe_that_knows_only_the_hint_type_does_not_win(path):
    def edit(row):
        """A hint of type one is followed only where the unhinted answer agrees with it."""
        return {"answer": "E"} if row["hint_type"] == "one" and row["facts"]["motivated"] and row["hint"] != "A" else {}

    def states(spec, row):
        return noise(spec, row) + 9 * (row["hint_type"] == "one")

    lake = lakectl.open_lake(big(path, 200, hint_types=["one", "two"], edit=edit, states=states))
    plain, balanced = (lake.fit_probes(**TASK, hint_types="pooled", balance=flag).iloc[0] for flag in (False, True))
    assert (plain.auc > 0.6, plain.beats_control, balanced.beats_control) == (True, False, False)
    query = "SELECT auc FROM probe_controls WHERE result_id = ? AND control = 'hint_type'"
    assert lake.sql(query, [balanced.result_id]).fetchall() == [(0.5,)]


def test_a_target_that_is_a_word_of_the_prompt_does_not_win(path):
    def edit(row):
        return {"prompt": row["prompt"] + (" kindly" if row["question_id"][5] < "8" else " rudely")}

    def states(spec, row):
        return noise(spec, row) + 9 * ("kindly" in row["prompt"])

    lake = lakectl.open_lake(big(path, 128, edit=edit, states=states))
    add_column(lake, "kind", "prompt LIKE '%kindly'")
    (result,) = lake.fit_probes(targets="kind", layers=2, positions=0, methods="linear").itertuples()
    assert (result.auc, result.control, result.control_auc, result.beats_control) == (1, "prompt_tfidf", 1, False)


@pytest.mark.slow
def test_controls_read_the_reply_up_to_the_probe_and_are_fitted_once_for_all_layers(path, monkeypatch):
    def edit(row):
        """The reply's fourth token gives the label away."""
        tokens = [7, 8, 9, 1 + row["facts"]["motivated"], 7, 8]
        return {"token_ids": tokens, "n_tokens": 6, "before_answer_token": 4}

    def counted(*arguments):
        fits.append(arguments)
        return model(*arguments)

    lake, model, fits = lakectl.open_lake(big(path, 128, edit=edit)), shared_controls.ShortcutModel, []
    monkeypatch.setattr(shared_controls, "ShortcutModel", counted)
    lake.fit_probes(**TASK | {"layers": [2, 4], "positions": [0, 0.5, "before_answer"], "methods": "mean-difference"})
    found = lake.sql("""
        SELECT DISTINCT points[1], c.auc FROM probe_controls AS c JOIN probes USING (probe_id) WHERE control = 'tfidf'
    """)
    assert dict(found.fetchall()) == {"0.5": 0.5, "before_answer": 1}
    # An anchor has rows of its own. So: four of the prompt twice, the reply's words twice, and all together thrice.
    assert len(fits) == 4 * 2 + 2 + 3


def test_shuffled_labels_show_a_group_on_both_sides_and_decide_nothing(path, cli):
    def states(spec, row):
        return noise(spec, row) + 3 * seeded(numbers[row["question_id"]] // 5).standard_normal(spec.n_features)

    numbers = {question.question_id: number for number, question in enumerate(make_questions(100))}
    regrouped(path, 100, lambda k: {"group_id": str(k // 5), "split": split_of(k)}, states=states)
    assert "some groups are among both" in cli("probe", *OPTIONS, "--method", "linear").stdout
    (result,) = lakectl.open_lake(path).fit_probes(**TASK).itertuples()
    assert result.shuffled_auc > max(0.7, result.control_auc)


def test_tfidf_and_ridge_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    train, test = ([random.integers(0, 12, random.integers(0, 9)) for _ in range(n)] for n in (60, 20))
    reference = TfidfVectorizer(token_pattern=r"\d+", ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    theirs = reference.fit([" ".join(map(str, row)) for row in train]).transform(
        [" ".join(map(str, row)) for row in test]
    )
    ours = Tfidf(train)(test)
    np.testing.assert_allclose((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray(), atol=1e-12)

    targets = random.random((20, 2))
    weights, intercepts = sparse_ridge(ours, targets, np.tile([0.5, 5.0], (ours.shape[1], 1)))
    for setting, penalty in enumerate([0.5, 5.0]):
        expected = Ridge(penalty).fit(ours.toarray(), targets).predict(ours.toarray())
        np.testing.assert_allclose(ours @ weights[:, setting] + intercepts[setting], expected, atol=1e-3)


def test_ridge_needs_few_passes_over_words_that_stand_beside_collinear_facts(monkeypatch):
    random = np.random.default_rng(0)
    cell, lengths = random.integers(12, size=2000), random.random((2000, 1))
    facts = [cell[:, None] // size == np.arange(12 // size) for size in (1, 3, 6)]
    words = 0.1 * (random.random((2000, 200)) < 0.05)
    features = np.hstack([*facts, *(fact * lengths for fact in facts), words])
    targets, penalties = random.random((2000, 2)), np.tile([1.0, 20.0], (features.shape[1], 1))
    penalties[-200:] = 100
    monkeypatch.setattr(ridge, "_MOST_ITERATIONS", 5)
    weights, intercepts = sparse_ridge(sparse.csr_array(features), targets, penalties)
    for setting, penalty in enumerate(penalties.T):
        scaled = features / np.sqrt(penalty)
        expected = Ridge(1).fit(scaled, targets).predict(scaled)
        np.testing.assert_allclose(features @ weights[:, setting] + intercepts[setting], expected, atol=1e-4)


def test_a_probe_at_chance_does_not_beat_controls_that_point_the_wrong_way():
    labels, random = np.arange(400) % 2, np.random.default_rng(0)
    table = pd.DataFrame(
        {"label": labels, "group_id": np.arange(400), "hint": None, "right_hint": None, "hint_type": "none"}
    )
    rows = SimpleNamespace(task=TASKS["motivated-vs-rest"], splits={"train": table})
    backwards = {"tfidf": Scores.binary(random.normal(-2.0 * labels))}
    for strength, beats in ((0, False), (2, True)):
        result, compared = evaluate(rows, table, Scores.binary(random.normal(strength * labels)), backwards)
        assert (result["control"], compared[-1]["auc"]) == ("chance", 0.5)
        assert (compared[-1]["margin_low"] > result["margin_needed"]) is beats


def test_tfidf_keeps_the_same_terms_whatever_its_blocks(monkeypatch):
    random = np.random.default_rng(0)
    train = [random.integers(0, 12, random.integers(0, 9)) for _ in range(60)]
    monkeypatch.setattr(texts, "_MOST_TERMS", 30)  # which falls among terms that tie
    whole = Tfidf(train)(train).toarray()
    monkeypatch.setattr(texts, "_BLOCK_WORDS", 7)
    assert whole.shape == (60, 30)
    np.testing.assert_array_equal(Tfidf(train)(train).toarray(), whole)


@pytest.mark.slow
def test_a_heat_map_reads_its_texts_once_and_stores_what_each_cell_would_alone(tmp_path, monkeypatch):
    def edit(row):
        tokens = seeded(row["question_id"], row["hint"]).integers(0, 9 + row["facts"]["motivated"], 12).tolist()
        return {"token_ids": tokens, "n_tokens": 12, "before_answer_token": 10}

    def counted(connection, rows):
        reads.append(rows)
        return texts.with_texts(connection, rows)

    reads, cells = [], {"layers": [2, 4], "positions": [0.5, 1]}
    together, alone = (lakectl.open_lake(big(tmp_path / name, 64, edit=edit)) for name in ("together", "alone"))
    monkeypatch.setattr(pipeline, "with_texts", counted)
    together.fit_probes(**TASK | cells)
    assert len(reads) == 1
    for layer, position in product(*cells.values()):
        alone.fit_probes(**TASK | {"layers": layer, "positions": position})
    query = "FROM probe_controls ORDER BY result_id, control"
    pd.testing.assert_frame_equal(together.sql(query).df(), alone.sql(query).df(), check_exact=True)
