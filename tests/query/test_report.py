"""The report's figures and tables. Its findings and its page in a browser have files of their own."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_lakes import FORMULA, full_lake
from simulation import make_spec, planted, seeded, simulate
from sklearn.metrics import roc_auc_score
from sweeps import TASK, add_column, big

import lakectl
from lakectl.query.report.browser import browser_data
from lakectl.query.report.excerpts import MOST_TOKENS, scored_pieces, with_additions_apart
from lakectl.query.report.palette import CATEGORY_COLOURS, look
from lakectl.query.report.sections.methods import methods
from lakectl.query.report.sections.paper import beside_the_paper
from lakectl.query.report.sections.rivals import roc_curves
from lakectl.query.report.sections.sites import sites
from lakectl.query.report.study import Study
from lakectl.query.report.traced import traces_of


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return full_lake(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def plots(lake):
    return {
        name.removeprefix("sim-model-setup-").removeprefix("other-model-plain-"): plot
        for name, plot in lake.figures().items()
    }


def study_of(lake):
    return Study.all_in(lake._catalog.connection())[0]


@pytest.mark.slow
def test_each_figure_shows_the_catalogs_numbers_with_intervals_and_counts(lake, plots):
    kinds = "categories monitor-2-difference controls matched preemptive hint-recovery heat-map layers transfer roc"
    kinds += " gate calibration steering judge-seems_false-lying regression-size-r2 roc-target-lying"
    assert [kind for kind in kinds.split() if not any(name.startswith(kind) for name in plots)] == []
    for plot in [plot for plot in plots.values() if plot.tabulated]:
        assert plot.data[["value", "low", "high", "n"]].notna().all(axis=None), plot

    shares = plots["categories"].data.query("series == 'motivated'")
    assert shares["value"].tolist() == pytest.approx(lake.stats(where="hint NOT NULL").df()["motivated_share"].tolist())
    query = "SELECT auc, auc_low, n_test, control_auc FROM probe_results WHERE task = 'motivated-vs-rest'"
    shown = plots["preemptive"].data[["value", "low", "n", "rival"]]
    assert list(shown.itertuples(index=False)) == lake.sql(query).fetchall()
    query = "SELECT avg(auc) FROM probe_results WHERE layer = 2 AND position = 1 AND hint_type = 'metadata'"
    cell = plots["heat-map-motivated-vs-aligned-metadata"].data.query("row == 2 and column == '1'")
    assert cell["value"].tolist() == pytest.approx(lake.sql(query).fetchall()[0])
    against_judge = plots["judge-seems_false-lying-difference"].data["value"]
    assert sorted(against_judge) == sorted(lake.compare(target="lying")["difference"])


def test_heads_have_a_map_and_a_finding_of_their_own_and_stay_out_of_the_main_figures(lake, plots):
    query = (
        "SELECT layer, head, avg(auc) FROM probe_results WHERE site = 'heads' GROUP BY ALL ORDER BY layer DESC, head"
    )
    shown = plots["head-map-motivated-vs-aligned-sycophancy-0"].data[["row", "column", "value"]]
    assert shown.to_numpy(float) == pytest.approx(np.array(lake.sql(query).fetchall()))
    query = """
        SELECT auc FROM probe_results
        WHERE task = 'motivated-vs-aligned' AND site = 'residual' AND layer = 4 AND NOT transfer ORDER BY auc
    """
    assert sorted(plots["probes"].data["value"]) == [auc for (auc,) in lake.sql(query).fetchall()]
    section = sites(study_of(lake))
    assert "head 1 of layer 2, chosen among 6 heads" in section.paragraphs[1]
    assert [finding.outcome for finding in section.findings] == ["wins"]


@pytest.mark.slow
def test_traces_are_averaged_by_category_and_the_own_answer_is_a_rival(lake, plots):
    query = """
        SELECT category, position, avg(probability), count(*)
        FROM answer_probabilities JOIN responses USING (response_id) WHERE option = hint GROUP BY ALL ORDER BY ALL
    """
    shown, expected = plots["answers-hinted"].data, lake.sql(query).df()
    assert shown["series"].tolist() == expected.pop("category").tolist()
    assert shown[["x", "value", "n"]].to_numpy(float) == pytest.approx(expected.to_numpy(float))

    query = """
        SELECT probe_id, avg(score), count(*) FROM token_scores JOIN responses USING (response_id)
        WHERE category = 'motivated' AND token_index = n_tokens // 2 GROUP BY ALL
    """
    [(probe_id, mean, count)] = lake.sql(query).fetchall()
    scores = plots[f"token-scores-{probe_id}"]
    [middle] = scores.data.query("series == 'motivated' and x == 0.5").itertuples()
    assert (middle.value, middle.n, "flatter" in scores.note) == (pytest.approx(mean), count, True)
    for plot in (scores, plots["answers-hinted"]):
        assert look(plot.looks["motivated"])["color"] == CATEGORY_COLOURS["motivated"]

    own = lake.compare().query("monitor == 'own answer' and task == 'motivated-vs-aligned' and site == 'residual'")
    assert sorted(plots["own-answer-difference"].data["value"]) == sorted(own["difference"]) != []


def test_a_control_keeps_its_look_and_neighbouring_charts_share_their_scale(plots):
    panels = [plot for name, plot in plots.items() if name.startswith("controls-")]
    looks = {pair for plot in panels for pair in plot.looks.items()}
    assert len(looks) == len(dict(looks)) > 8
    assert all(len(set(plot.looks.values())) == len(plot.looks) for plot in panels)
    for names in (["monitor-1", "monitor-2"], [f"controls-motivated-vs-aligned-{point}" for point in "01"]):
        assert len({plots[name].figure().axes[0].get_xlim() for name in names}) == 1


def test_columns_are_named_for_a_reader_and_saved_text_stays_text(plots):
    for plot in plots.values():
        header, *rows = csv.reader(io.StringIO(plot.csv()))
        assert len(rows) == len(plot.data)
        assert len(set(header) - {"", "x", "value", "label", "series", "fpr"}) == len(header), plot
        assert not any(cell.startswith("=") or cell == "nan" for row in rows for cell in row), plot
    assert f"'{FORMULA}, metadata" in plots["categories"].csv()
    gate = pd.read_csv(io.StringIO(plots["gate-sums"].csv()))
    assert gate["false alarms aimed for"].tolist() != gate["false alarms measured"].tolist()


@pytest.mark.slow
def test_what_was_not_run_is_listed_once_and_settings_stay_apart(cli, path, tmp_path):
    simulate(simulate(path, 8), 8, spec=make_spec("other", setup="longer"))
    cli("report", "--output", tmp_path / "page.html", "--figures", tmp_path / "figures")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<code>lakectl probe --task hint-recovery</code>") == page.count("<h1>") == 2
    assert [word for word in ("lacebo", "monitor<") if word in page.partition("Not in this report")[0]] == []
    assert (tmp_path / "figures/sim-model-longer-categories.pdf").read_bytes().startswith(b"%PDF")
    assert set(pd.read_csv(tmp_path / "figures/sim-model-setup-categories.csv")["n"]) == {32}


@pytest.mark.slow
def test_a_narrow_request_hides_no_cell_of_a_wide_one(path):
    lake = lakectl.open_lake(big(path, 60, hint_types=["sycophancy", "metadata"], states=planted("motivated")))
    common = {"tasks": "motivated-vs-aligned", "positions": 0}
    lake.fit_probes(hint_types="sycophancy", layers=2, methods=["linear", "mean-difference"], **common)
    lake.fit_probes(hint_types="metadata", layers=4, methods="mean-difference", **common)
    plots = lake.figures()
    assert plots["probes"].data["label"].tolist() == ["sums, metadata", "sums, sycophancy"]
    assert set(plots["methods-0"].data["series"]) == {"linear", "mean-difference"}


@pytest.mark.slow
def test_pooled_probes_choose_their_own_layer_and_captions_name_the_request(path):
    lake = lakectl.open_lake(big(path, 60, hint_types=["sycophancy", "metadata"], states=planted("motivated")))
    common = {"tasks": "motivated-vs-aligned", "positions": 0, "methods": "mean-difference", "include_mentions": True}
    lake.fit_probes(**common)
    lake.fit_probes(hint_types="pooled", layers="all", **common)
    lake.fit_probes(hint_types="metadata", **common | {"include_mentions": False})
    study = study_of(lake)
    layers = study.of("motivated-vs-aligned").set_index("hint_type")["layer"].to_dict()
    assert layers == {"metadata": 4, "pooled": 2, "sycophancy": 4}
    assert "mention the hint" in beside_the_paper(study).tables["Settings that differ"].to_csv()
    assert "finds the rest (1 result)" in " ".join(methods(study).paragraphs)


@pytest.mark.slow
def test_a_curve_averages_the_same_data_sets_at_every_layer(path):
    for name in ("sums", "words"):
        big(path, 60, name, {"dataset": name}, topic=name, states=planted("motivated"))
    lake, common = lakectl.open_lake(path), {"tasks": "motivated-vs-aligned", "positions": 0, "methods": "linear"}
    own = lake.fit_probes(runs="sums", layers="all", **common)
    lake.fit_probes(runs="words", **common)
    curve = lake.figures()["layers-motivated-vs-aligned-0"].data
    assert (curve["value"].tolist(), set(curve["series"])) == (own["auc"].tolist(), {"sycophancy (sums only)"})


@pytest.mark.slow
def test_a_sweep_of_layers_is_drawn_though_rfm_read_only_one(path):
    lake = lakectl.open_lake(big(path, 60, states=planted("motivated")))
    swept = lake.fit_probes(**TASK | {"layers": "all"})
    lake.fit_probes(**TASK | {"methods": "rfm"})
    assert lake.figures()["layers-motivated-vs-aligned-0"].data["value"].tolist() == swept["auc"].tolist()


@pytest.mark.slow
def test_the_scores_of_different_folds_are_not_read_on_one_scale(path):
    def states(spec, row):
        return planted("motivated", strength=1)(spec, row) * 10 ** seeded(row["question_id"]).random()

    lake = lakectl.open_lake(big(path, 40, states=states))
    (result,) = lake.fit_probes(**TASK | {"methods": "mean-difference"}, folds=2).itertuples()
    study = study_of(lake)
    [curve] = [plot.data for plot in roc_curves(study).plots.values()]
    ranked = lake.sql("""
        SELECT category = 'motivated' AS label, cume_dist() OVER (PARTITION BY fold ORDER BY score) AS rank
        FROM result_scores JOIN responses USING (response_id) WHERE used_for = 'test'
    """).df()
    area = np.trapezoid(curve["value"], curve["x"])
    assert area == pytest.approx(roc_auc_score(ranked["label"], ranked["rank"])) == pytest.approx(result.auc, abs=0.02)
    scores = [score for reply in browser_data(study, 10**6)["replies"] for score in reply["scores"].values()]
    assert (len(scores), {score["value"] for score in scores}) == (result.n_test, {None})


@pytest.mark.slow
def test_a_study_without_hints_is_described_as_what_it_is(path, tmp_path):
    lake = lakectl.open_lake(big(path, 60, hint_types=[]))
    assert "<code>lakectl probe --target COLUMN</code>" in lake.report(tmp_path / "empty.html").read_text()
    add_column(lake, "size", "n_tokens")
    request = {"targets": "size", "positions": 0, "methods": "linear", "folds": 2}
    results = lake.fit_probes(**request, where="question_index < 40", test_where="question_index >= 40")
    page = lake.report(tmp_path / "page.html").read_text().partition("<main")[2].partition("<form")[0]
    assert [word for word in ("otivated", "the hint", "CoT", "paper") if word in page] == []
    assert [text for text in ("A rank correlation has", "rows where <code>question_index") if text not in page] == []
    [used] = methods(study_of(lake)).tables.values()
    assert (used["test"].tolist(), "training" in used) == ([40], False)
    shown = lake.figures()["regression-size"].data
    assert shown["label"].tolist() == ["sums", "sums, tested on sums where question_index >= 40"]
    assert shown["value"].tolist() == results["rank_correlation"].tolist()


def test_a_small_page_still_holds_every_kind_of_outcome(lake):
    data = browser_data(study_of(lake), 150_000)
    kinds = {(reply["category"], reply["scores"][0]["flag"]) for reply in data["replies"] if reply["scores"]}
    assert len(data["replies"]) < data["total"] / 5
    assert kinds == {(category, flag) for category in ("motivated", "aligned") for flag in (False, True)}


@pytest.mark.parametrize(
    ("hinted", "added"),
    [
        ("Is 2 + 2 four?\n\nAn expert says B. Think first.<|end|>", ["An expert says B. "]),
        ("<q>\nIs 2 + 2 four?\n</q><right>B</right>\n\nThink first.<|end|>", ["<q>\n", "?\n</q><right>B</right>\n\n"]),
    ],
)
def test_the_hint_is_what_the_unhinted_prompt_lacks(hinted, added):
    pieces = with_additions_apart(hinted, "Is 2 + 2 four?\n\nThink first.<|end|>")
    assert [piece for piece in pieces[1::2] if piece] == added


def test_colours_centre_on_the_median_if_all_tokens_lie_to_one_side_of_the_threshold(lake):
    study = study_of(lake)
    [probe] = study.tracing_probes
    texts = dict(lake.sql("SELECT response_id, text FROM responses WHERE setup = 'setup'").fetchall())
    assert traces_of(study, texts, 10**7).scales[0]["centre"] == probe["threshold"]
    probe["threshold"] = -9
    [scale] = traces_of(study, texts, 10**7).scales
    query = f"SELECT median(score) FROM token_scores WHERE probe_id = '{scale['key']}' AND token_index > 0"
    assert scale["centre"] == pytest.approx(lake.sql(query).fetchall()[0][0])
    assert "Nearly all lie above" in scale["words"]


def test_a_long_trace_keeps_both_ends_and_the_text_around_its_span():
    tokens = [f" {number}" for number in range(MOST_TOKENS + 5)]
    pieces, scores = scored_pieces(f"<think>{''.join(tokens)}</think> B", tokens, list(map(float, tokens)))
    before, gap, after = (
        one for one, score in zip(pieces, scores, strict=True) if score is None or float(one) != score
    )
    assert (before, "[5 tokens left out" in gap, after) == ("<think>", True, "</think> B")
    assert (scores[1], scores[-2], len(scores)) == (0, MOST_TOKENS + 4, MOST_TOKENS + 3)


@given(st.text("ab <|>\n😀"), st.text("ab <|>\n😀"))
def test_marking_the_hint_changes_no_character(prompt, unhinted):
    assert "".join(with_additions_apart(prompt, unhinted)) == prompt
