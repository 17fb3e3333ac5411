"""How a sweep's results look to a person: a table with a verdict on each line, or a grid where one reads better."""

import json
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .tables import print_table, printable

Record = dict[str, Any]
Label = Callable[[Record], str]


def print_results(results: Sequence[Record], best_layers_only: bool) -> None:
    """`best_layers_only` is for layers that the user did not ask for, of which one is the headline."""
    own = [result for result in results if not result["transfer"]]
    for (run, task), group in _grouped(own, lambda result: (result["run"], result["task"])).items():
        print(f"\n{task} on {run}")
        n_layers = len({_layer(result) for result in group})
        if n_layers > 1 and not best_layers_only:
            for (hint_type, method), cells in _grouped(
                group, lambda result: (result["hint_type"], result["method"])
            ).items():
                print(f"\nTest {_metric_name(cells[0])} for {hint_type}, {method}, by layer and position")
                _print_grid(cells, "layer", _layer, _position)
        if n_layers > 1:
            print(f"\nAt the best of {n_layers} layers, chosen on validation rows")
        _print_lines([result for result in group if result["best_layer"] or n_layers == 1])
    _print_transfers(results)
    _print_failures(results)
    if any(result["transfer"] for result in results) or (
        not best_layers_only and not all(r["best_layer"] for r in results)
    ):
        print("\nIn a grid, * marks a probe that beats its strongest control. `probe_results` has the intervals.")


def _print_lines(results: Sequence[Record]) -> None:
    metric = results[0]["metric"]

    def line(result: Record) -> list[Any]:
        where = [result["hint_type"], _layer(result), _position(result), result["method"]]
        counts = json.loads(result["class_counts"])["test"].values()
        rows = "/".join(map(str, counts)) if metric == "auc" else str(sum(counts))
        if result["error"]:
            return [*where, rows, "failed", "", "", result["probe_id"]]
        control = f"{result['control']} {result[f'control_{metric}']:.2f}"
        margin = _interval(result, "margin", "+.2f")
        verdict = f"beats it, {margin}" if result["beats_control"] else f"does not beat it, {margin}"
        return [*where, rows, _interval(result, metric, ".2f"), control, verdict, result["probe_id"]]

    classes = "/".join(json.loads(results[0]["class_counts"])["test"]) if metric == "auc" else "test rows"
    figure = f"test {_metric_name(results[0])} (95%)"
    columns = [
        "hint type",
        "layer",
        "position",
        "method",
        classes,
        figure,
        "strongest control",
        "the probe",
        "probe_id",
    ]
    print_table(columns, map(line, results), most=None)
    for (hint_type, lost), group in _grouped(results, lambda result: (result["hint_type"], result["lost"])).items():
        classes_lost = [
            f"{name} {', '.join(f'{count} {reason}' for reason, count in reasons.items())}"
            for name, reasons in sorted(json.loads(lost).items())
        ]
        if classes_lost:
            positions = ", ".join(dict.fromkeys(map(_position, group)))
            print(f"Rows lost, all splits ({hint_type} at {positions}): {'; '.join(classes_lost)}")


def _print_transfers(results: Sequence[Record]) -> None:
    """A matrix for each thing that differs between training and test, with each probe's own result in it."""
    sides: dict[str, tuple[Label, Label]] = {
        "dataset": (lambda result: result["dataset"], lambda result: result["test_dataset"]),
        "hint type": (lambda result: result["hint_type"], lambda result: result["test_hint_type"]),
        "position": (
            _position,
            lambda result: _point(result["test_position"], result["test_anchor"]) or _position(result),
        ),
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
            facts = [result["task"], result["model"], result["method"], f"layer {_layer(result)}"]
            return result["setup"], *facts, *(fact for fact in fixed if fact != "selection all")

        members = [result for result in results if differing(result) in ((), axes) and result["best_layer"]]
        for (_, *facts), group in _grouped(members, title).items():
            print(
                printable(f"\nTransfer across {' and '.join(axes)}, test {_metric_name(group[0])}: {', '.join(facts)}")
            )
            _print_grid(
                group,
                "trained on \\ tested on",
                lambda result: label(result, 0),
                lambda result: label(result, 1),
            )


def _print_grid(results: Sequence[Record], corner: str, row: Label, column: Label) -> None:
    def figure(result: Record) -> str:
        return "failed" if result["error"] else f"{result[result['metric']]:.2f}{'*' * bool(result['beats_control'])}"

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


def _print_failures(results: Sequence[Record]) -> None:
    for error, group in _grouped(
        [result for result in results if result["error"]], lambda result: result["error"]
    ).items():
        first = group[0]
        others = f" and {len(group) - 1} more" * (len(group) > 1)
        cell = ", ".join(first[name] for name in ("task", "test_dataset", "test_hint_type"))
        print(printable(f"\nFailed: {cell}, layer {_layer(first)}, position {_position(first)}{others}"))
        print(textwrap.indent(textwrap.fill(error, 108), "  "))


def _grouped(results: Iterable[Record], key: Callable[[Record], Any]) -> dict[Any, list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def _interval(result: Record, name: str, style: str) -> str:
    return f"{result[name]:{style}} ({result[f'{name}_low']:{style}} to {result[f'{name}_high']:{style}})"


def _metric_name(result: Record) -> str:
    return "AUC" if result["metric"] == "auc" else "accuracy"


def _layer(result: Record) -> str:
    return ",".join(map(str, result["layers"]))


def _position(result: Record) -> str:
    return ",".join(result["points"]) + (f" ({result['combine']})" if result["combine"] else "")


def _point(position: float | None, anchor: str | None) -> str | None:
    return anchor if position is None else f"{position:g}"
