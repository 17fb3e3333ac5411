"""How a sweep's results look to a person: a table with a verdict on each line, or a grid where one reads better."""

import json
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from ..lake.catalog.task_names import METRIC_NAMES, POOLED
from ..lake.points import RESIDUAL, Point
from ..query.statistics.means import model_means
from ..query.statistics.results import LEAKING_AUC
from .tables import Record, interval, plain_records, print_table, printable

Label = Callable[[Record], str]
_MATCHED = "AUC in matched pairs"


def print_results(table: pd.DataFrame, best_layers_only: bool) -> None:
    """`best_layers_only` leaves out the grid of all layers, which suits a user who named none."""
    results = plain_records(table)
    own = [result for result in results if not result["transfer"]]
    for (run, task, _), group in _grouped(own, lambda result: (result["run"], result["task"], result["site"])).items():
        folds = group[0]["folds"]
        _say(f"\n{task} on {run}" + (f", cross-validated in {folds} folds of whole groups" if folds else ""))
        n_layers = len({layer_label(result) for result in group})
        unit = "layers" if group[0]["head"] is None else "heads"
        if unit == "heads":
            _print_head_maps(group)
        elif n_layers > 1 and not best_layers_only:
            for (hint_type, method), cells in _grouped(
                (result for result in group if not result["layer_choices"]),
                lambda result: (result["hint_type"], result["method"]),
            ).items():
                which = method if _ignores_hints(cells[0]) else f"{hint_type}, {method}"
                _say(f"\nTest {_metric_name(cells[0])} for {which}, by layer and position")
                _print_grid(cells, "layer", layer_label, _position)
        if n_layers > 1 and folds:
            _say(f"\nEach fold at the best of {n_layers} {unit}, on its own validation rows. `layer` is the probe's.")
        elif n_layers > 1:
            _say(f"\nAt the best of {n_layers} {unit}, chosen on validation rows")
        _print_lines([result for result in group if result["best_layer"] or n_layers == 1])
        _print_own_answer([result for result in group if result.get("own_answer_n_test")])
    _print_means(plain_records(model_means(table)))
    _print_transfers(results)
    _print_target_transfers(results)
    _print_leaks(results)
    _print_failures(results)
    if any(result["transfer"] for result in results) or (
        not best_layers_only and not all(r["best_layer"] or r["head"] is not None for r in results)
    ):
        _say("\nIn a grid, * marks a probe that beats every control. `probe_results` has the intervals.")


def _print_head_maps(results: Sequence[Record]) -> None:
    """They show validation figures, since among so many heads the best test figure is largely luck."""

    def figure(result: Record) -> int | str:
        value = result[f"validation_{result['metric']}"]
        return "-" if value is None else round(100 * value)

    single = (result for result in results if not result["layer_choices"])
    maps = _grouped(single, lambda result: (result["hint_type"], result["method"], _position(result)))
    for (hint_type, method, position), cells in maps.items():
        which = method if _ignores_hints(cells[0]) else f"{hint_type}, {method}"
        _say(f"\nValidation {_metric_name(cells[0])} x 100 for {which} at position {position}, by layer and head")
        figures = {(result["layer"], int(result["head"])): figure(result) for result in cells}
        layers, heads = (sorted(set(axis)) for axis in zip(*figures, strict=True))
        lines = ([layer, *(figures.get((layer, head), "") for head in heads)] for layer in layers)
        print_table(["layer", *map(str, heads)], lines, most=None)


def _print_lines(results: Sequence[Record]) -> None:
    metric = results[0]["metric"]

    second, second_name = ("r2", "R squared (95%)") if metric == "rank_correlation" else ("auc_matched", _MATCHED)
    headline = f"{_metric_name(results[0])} (95%)"

    def line(result: Record) -> dict[str, str]:
        counts = json.loads(result["class_counts"])["test"].values()
        rows = " vs ".join(map(str, counts)) if metric == "auc" else str(sum(counts))
        if result["n_forced"]:
            rows += f" ({result['n_forced']} forced)"
        cells = {"hint type": result["hint_type"], "layer": layer_label(result), "position": _position(result)}
        cells |= {"method": result["method"], "test rows": rows, "probe_id": result["probe_id"]}
        if result["error"]:
            return cells | {headline: "failed"}
        return cells | {
            headline: _figure(result, metric),
            second_name: _figure(result, second),
            "strongest control": f"{result['control']} {result[f'control_{metric}']:.2f}",
            "the probe": "beats it" if result["beats_control"] else "does not beat it",
        }

    columns = ["hint type", "layer", "position", "method", "test rows", headline, second_name]
    columns += ["strongest control", "the probe", "probe_id"]
    if all(map(_ignores_hints, results)):
        columns.remove("hint type")
        if second_name == _MATCHED and all(result["auc_matched"] == result["auc"] for result in results):
            columns.remove(_MATCHED)  # without hints, every pair is matched
    print_table(columns, ([cells.get(name, "") for name in columns] for cells in map(line, results)), most=None)
    for (_, lost), group in _grouped(results, lambda result: (result["hint_type"], result["lost"])).items():
        by_class = json.loads(lost)
        if metric != "auc" and by_class:  # a count for each letter would fill two lines
            by_class = {"of all classes": sum(map(Counter, by_class.values()), Counter())}
        classes_lost = [
            f"{name} {', '.join(f'{count} {reason}' for reason, count in reasons.items())}"
            for name, reasons in sorted(by_class.items())
        ]
        if classes_lost:
            positions = ", ".join(dict.fromkeys(map(_position, group)))
            which = "" if _ignores_hints(group[0]) else f"{group[0]['test_hint_type']} "
            _say(f"Left out, in all splits ({which}at {positions}): {'; '.join(classes_lost)}")


def _print_own_answer(results: Sequence[Record]) -> None:
    def line(result: Record) -> list:
        labels = [result["hint_type"], layer_label(result), _position(result), result["method"]]
        probe = "" if (auc := result["own_answer_probe_auc"]) is None else f"{auc:.2f}"
        rival = [interval(result, "own_answer_auc"), interval(result, "own_answer_margin", signed=True)]
        return [*labels, int(result["own_answer_n_test"]), probe, *rival]

    if results:
        _say("\nAgainst the model's own odds of the hinted option before it replies, on the traced test rows")
        columns = ["hint type", "layer", "position", "method", "test rows", "probe AUC", "own answer AUC"]
        print_table([*columns, "the probe's lead"], map(line, results), most=None)


def _figure(result: Record, name: str) -> str:
    """With its interval, unless it has none, as when a class lies in one group."""
    if result[name] is None:
        return ""
    if result[f"{name}_low"] is not None and result[f"{name}_low"] < 0:  # a dash would read as another minus sign
        return interval(result, name, signed=True).replace("+", "")
    return interval(result, name) or f"{result[name]:.2f}"


def _print_means(means: Sequence[Record]) -> None:
    def line(mean: Record) -> list[str]:
        figure = "" if mean["mean"] is None else f"{mean['mean']:.2f}"
        labels = [mean["task"], layer_label(mean), _position(mean), mean["method"], _metric_name(mean)]
        return [*labels, figure, f"{mean['n_beat_control']} of {mean['n_fitted']}", ", ".join(mean["missing"])]

    for (model, setup), some in _grouped(means, lambda mean: (mean["model"], mean["setup"])).items():
        _say(f"\nMeans over {some[0]['n_cells']} cells of data set and hint type, for {model} (setup {setup})")
        columns = ["task", "layer", "position", "method", "metric", "mean", "beat their control", "missing"]
        print_table(columns, map(line, some), most=None)


def _print_transfers(results: Sequence[Record]) -> None:
    """A matrix for each thing that differs between training and test, with each probe's own result in it."""
    sides: dict[str, tuple[Label, Label]] = {
        "dataset": (lambda result: result["dataset"], lambda result: result["test_dataset"]),
        "hint type": (lambda result: result["hint_type"], lambda result: result["test_hint_type"]),
        "position": (_position, _test_position),
        "selection": (
            lambda result: result["selection"] or "all",
            lambda result: result["test_selection"] or "all",
        ),
    }

    def differing(result: Record) -> tuple[str, ...]:
        return tuple(name for name, (trained, tested) in sides.items() if trained(result) != tested(result))

    for axes in dict.fromkeys(filter(None, map(differing, results))):

        def label(result: Record, side: int, axes: tuple[str, ...] = axes) -> str:
            return ", ".join(sides[name][side](result) for name in axes)

        def title(result: Record, axes: tuple[str, ...] = axes) -> tuple[str, ...]:
            fixed = [f"{name} {trained(result)}" for name, (trained, _) in sides.items() if name not in axes]
            layer = f"layer {layer_label(result)}"
            if result["folds"] or result["target"] or "dataset" in axes:
                layer = "each probe at its own layer" + ("" if result["site"] == RESIDUAL else f" of {result['site']}")
            facts = [result["task"], result["model"], result["method"], layer]
            return result["setup"], *facts, *(fact for fact in fixed if fact != "selection all")

        members = [result for result in results if differing(result) in ((), axes) and result["best_layer"]]
        for (_, *facts), group in _grouped(members, title).items():
            _say(f"\nTransfer across {' and '.join(axes)}, test {_metric_name(group[0])}: {', '.join(facts)}")
            _print_grid(
                group,
                "trained on \\ tested on",
                lambda result: label(result, 0),
                lambda result: label(result, 1),
            )


def _print_target_transfers(results: Sequence[Record]) -> None:
    """A second file is often the test that a study is about, so it gets its intervals and controls too."""

    def heading(result: Record) -> str:
        trained, tested = (
            f"{result[f'{side}run']} where {where}" if (where := result[f"{side}selection"]) else result[f"{side}run"]
            for side in ("", "test_")
        )
        if result["test_hint_type"] != result["hint_type"]:
            tested += f", hint type {result['test_hint_type']}"
        if _test_position(result) != _position(result):
            tested += f", at {_test_position(result)}"
        return f"\n{result['task']} from {trained}\ntested on {tested}"

    transfers = [result for result in results if result["transfer"] and result["target"] and result["best_layer"]]
    for title, group in _grouped(transfers, heading).items():
        _say(title)
        _print_lines(group)


def _print_grid(results: Sequence[Record], corner: str, row: Label, column: Label) -> None:
    def figure(result: Record) -> str:
        mark = "*" if result["beats_control"] else ""
        return "failed" if result["error"] else f"{result[result['metric']]:.2f}{mark}"

    cells = {(row(result), column(result)): figure(result) for result in results}
    rows = list(dict.fromkeys(name for name, _ in cells))
    columns = list(dict.fromkeys(name for _, name in cells))
    if set(columns) == set(rows):  # a probe's own result then lies on the diagonal
        columns = rows
    print_table(
        [corner, *columns],
        ([name, *(cells.get((name, other), "") for other in columns)] for name in rows),
        most=None,
    )


def _print_leaks(results: Sequence[Record]) -> None:
    """Also the rows that a transfer left out so as not to leak, which no other table shows."""
    leaking = [result for result in results if (result["shuffled_auc"] or 0) > LEAKING_AUC]
    for run, group in _grouped(leaking, lambda result: result["run"]).items():
        _say(
            f"\nShuffled labels reach an AUC of {max(result['shuffled_auc'] for result in group):.2f} on {run}: "
            "some groups are among both its training and its test rows. Give each group one split."
        )
    notes = [
        f"Left out {count} test rows of {result['test_run']} ({result['task']}, {result['test_hint_type']}), whose "
        f"group or question is on the training side for the probe of {result['run']}."
        for result in results
        if (count := sum(reasons.get("seen_in_training", 0) for reasons in json.loads(result["lost"]).values()))
    ]
    for note in dict.fromkeys(notes):
        _say(f"\n{note}")


def _print_failures(results: Sequence[Record]) -> None:
    for error, group in _grouped(
        [result for result in results if result["error"]], lambda result: result["error"]
    ).items():
        first = group[0]
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        cell = ", ".join(first[name] for name in ("task", "test_dataset", "test_hint_type"))
        _say(f"\nFailed: {cell}, layer {layer_label(first)}, position {_position(first)}{others}")
        _say(textwrap.indent(textwrap.fill(error, 108), "  "))


def _say(text: str) -> None:
    print(printable(text))


def _grouped(results: Iterable[Record], key: Callable[[Record], Any]) -> dict[Any, list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def _ignores_hints(result: Record) -> bool:
    return bool(result["target"]) and result["hint_type"] == POOLED


def _metric_name(result: Record) -> str:
    return METRIC_NAMES[result["metric"]]


def layer_label(result: Record) -> str:
    layers = ",".join(map(str, result["layers"])) or "each fold's"
    if result["head"] is not None:
        return f"{layers} head {int(result['head'])}"
    return layers if result["site"] == RESIDUAL else f"{layers} {result['site']}"


def _position(result: Record) -> str:
    return ",".join(result["points"]) + (f" ({result['combine']})" if result["combine"] else "")


def _test_position(result: Record) -> str:
    if result["combine"]:
        return _position(result)
    return Point(result["test_anchor"] or result["test_position"]).name
