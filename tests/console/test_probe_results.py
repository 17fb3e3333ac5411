import shutil

import pytest
from simulation import planted
from sweeps import OPTIONS, TASK, big

import lakectl


@pytest.mark.slow
def test_the_output_says_whether_the_probe_beats_its_control(path, cli):
    big(path, states=planted("wrong_hint"), knows=0.7)
    output = cli("probe", *OPTIONS).stdout
    assert output.count("does not beat it") == 2
    lake = lakectl.open_lake(path)
    shortcut = lake.fit_probes(**TASK).iloc[0]
    assert shortcut.auc > 0.75
    assert abs(shortcut.auc_wrong_hints + shortcut.auc_right_hints - 1) < 0.4
    balanced = lake.fit_probes(**TASK, balance=True).iloc[0]
    assert balanced.auc < 0.7
    assert balanced.n_positive == balanced.n_negative
    query = "SELECT auc FROM probe_controls WHERE result_id = ? AND control IN ('wrong_hint', 'hint_letter')"
    assert lake.sql(query, [balanced.result_id]).fetchall() == [(0.5,), (0.5,)]

    shutil.rmtree(path)
    big(path, 256, states=planted("motivated"))
    assert cli("probe", *OPTIONS).stdout.count("beats it") == 2


@pytest.mark.slow
def test_a_models_mean_names_its_missing_cells(path, cli):
    big(path, 128, hint_types=["one", "two"])
    lake = lakectl.open_lake(big(path, 4, "kin", {"dataset": "few"}, hint_types=["one"]))
    mean = cli("probe", *OPTIONS, "--method", "linear").stdout.split("Means over 3 cells")[1].splitlines()[3].split()
    assert (mean[5], mean[-1]) == (f"{lake.fit_probes(**TASK).auc.mean():.2f}", "few/one")


def test_a_layer_that_fails_in_one_data_set_does_not_split_the_mean(path, cli):
    def blank_first_layer(spec, row):
        states = planted("motivated")(spec, row)
        states[0] = 1
        return states

    big(path, 40, states=planted("motivated"))
    big(path, 40, "kin", {"dataset": "kin"}, topic="kin", states=blank_first_layer)
    words = "--task motivated-vs-aligned --layers all --positions 0 --method mean-difference --folds 2"
    _, _, _, mean, after = cli("probe", *words.split()).stdout.split("Means over 2 cells")[1].splitlines()[:5]
    chosen = (
        lakectl.open_lake(path).sql("SELECT auc, layer_choices FROM probe_results WHERE layer_choices NOTNULL").df()
    )
    assert chosen["layer_choices"].map(len).nunique() == 2
    assert (mean.split()[1:3], mean.split()[6], after) == (["each", "fold's"], f"{chosen['auc'].mean():.2f}", "")


def test_names_from_users_do_not_drive_the_terminal(path, cli):
    big(path, 100, hint_types=["a\x1b[2Jb"], edit=lambda row: {"mentions_hint": row["hint"] == "A"})
    output = cli("probe", *OPTIONS, "--layers", "2,4", "--method", "mean-difference").stdout
    assert "Left out, in all splits (a\\x1b[2Jb at 0)" in output
    assert "\x1b" not in output
