"""One model with one set of settings, and the results that stand for it. Two studies are never mixed."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import duckdb
import pandas as pd

from ...lake.catalog.database import configured, narrow_responses
from ...lake.catalog.tables import literal, quoted
from ...lake.catalog.task_names import ALIGNED, POOLED, RECOVERY, RESISTANT, REST, RIVALS
from ...lake.catalog.traces import HAS_TRACED
from ...lake.points import HEADS, RESIDUAL, SITES, Point
from ...lake.settings import Settings
from ...options.judging import CompareOptions
from ..sql import records
from ..statistics.comparison import against_judge, against_own_answer, compare
from ..statistics.pairings import pairings
from ..statistics.results import current_results, headline
from .words import SITE_TERMS, counted, joined, point_name, task_name

_VARIANT = ["narrowed", "balanced", "with_mentions", "other_recipe", "folds", "selection"]  # the plainest sorts first
_TASK_ORDER = {task: place for place, task in enumerate((ALIGNED, REST, RESISTANT, RECOVERY))}
_REPLIES = """
SELECT dataset, hint_type, count(*) AS replies, count(category) AS hinted,
       count(*) FILTER (category = 'motivated') AS motivated,
       count(*) FILTER (finish_reason = 'failed') AS failed,
       count(*) FILTER (answer IS NULL AND n_options > 0 AND finish_reason IS DISTINCT FROM 'failed') AS unparsed,
       count(*) FILTER (finish_reason = 'length') AS cut_off,
       count(*) FILTER (answer_source = 'forced') AS forced,
       count(*) FILTER (answer_source IN ('corrected', 'extracted')) AS relabelled,
       count(*) FILTER (mentions_hint) AS mentions,
       count(*) FILTER (token_source = 'text') AS from_text,
       median(n_tokens)::INTEGER AS median_tokens, max("sample") + 1 AS samples
FROM responses WHERE setup = $setup GROUP BY 1, 2 ORDER BY 1, hint_type != 'none', 2
"""
_QUESTIONS = """
SELECT dataset, count(*) AS questions, count(*) FILTER (split = 'test') AS test,
       count(*) FILTER (split = 'validation') AS validation
FROM (SELECT DISTINCT dataset, question_id, split FROM responses WHERE setup = $setup) GROUP BY 1 ORDER BY 1
"""
_SHORT_VERDICTS = """
CREATE TEMP TABLE monitor_scores AS SELECT * REPLACE (NULL::VARCHAR AS reasoning) FROM memory.main.monitor_scores
"""
_READERS = """
SELECT monitor, coalesce(model, monitor) AS model FROM monitors SEMI JOIN (
    FROM monitor_scores SEMI JOIN (FROM responses WHERE setup = $setup) USING (response_id)
) USING (monitor) ORDER BY created_at
"""
_JUDGES = """
FROM judges SEMI JOIN (
    FROM judge_verdicts SEMI JOIN (FROM responses WHERE setup = $setup) USING (response_id)
) USING (judge) ORDER BY column_name
"""
_TRACING = f"""
SELECT probe_id, task, target, method, layers, points, threshold, classes, folds FROM probes
WHERE setup = $setup AND NOT stale AND {HAS_TRACED} ORDER BY created_at DESC, probe_id
"""


class Rival(NamedTuple):
    """A monitor or a judge that a task's probes are compared with."""

    monitor: str  # its name in the catalog
    name: str
    sign: int = 1  # -1 for a judge whose yes means the target's negative class


@dataclass
class Study:
    connection: duckdb.DuckDBPyConnection  # it lacks the texts of replies and of monitors' verdicts, and is quick
    with_texts: duckdb.DuckDBPyConnection
    runs: list[dict[str, Any]]
    every_result: pd.DataFrame
    _chosen: dict[tuple, pd.DataFrame] = field(default_factory=dict, repr=False)  # what `of` has given

    @classmethod
    def all_in(cls, connection: duckdb.DuckDBPyConnection) -> list[Study]:
        runs = records(connection.sql("FROM runs WHERE parent IS NULL ORDER BY created_at"))
        quick = configured(connection.cursor())
        # The statistics all name `responses`, whose joins would be done again for each of them.
        quick.execute(f"CREATE TEMP VIEW responses AS FROM {narrow_responses(connection)}")
        for view in ("probes", "probe_results", "run_progress"):  # each query of these counts all replies
            quick.execute(f"CREATE TEMP TABLE {view} AS FROM memory.main.{view}")
        quick.execute(_SHORT_VERDICTS)
        results = current_results(quick)
        return [
            cls(quick, connection, [run for run in runs if run["setup"] == setup], results[results["setup"] == setup])
            for setup in dict.fromkeys(run["setup"] for run in runs)
        ]

    @property
    def setup(self) -> str:
        return self.runs[0]["setup"]

    @property
    def model(self) -> str:
        return self.runs[0]["model"]

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_stored(json.loads(self.runs[0]["settings"]))

    @cached_property
    def replies(self) -> pd.DataFrame:
        """Counts, for each data set and hint type."""
        return self.query(_REPLIES)

    @cached_property
    def questions(self) -> pd.DataFrame:
        """Counts, for each data set."""
        return self.query(_QUESTIONS)

    @cached_property
    def hinted(self) -> bool:
        """False for plain texts, prompts and transcripts with no hints, to which the paper's study does not apply."""
        return bool((self.replies["hint_type"] != "none").any())

    @property
    def of_texts(self) -> bool:
        return self.settings.source == "texts"

    @property
    def unit(self) -> str:
        """What its rows are."""
        return "texts" if self.of_texts else "replies"

    @property
    def inputs(self) -> str:
        return "texts" if self.of_texts else "questions" if self.hinted else "prompts"

    @property
    def title(self) -> str:
        return f"{'Motivated reasoning in' if self.hinted else 'Probes of'} {short_name(self.model)}"

    def when(self, point: str) -> str:
        return point_name(point, self.of_texts)

    def query(self, sql: str) -> pd.DataFrame:
        """Run a query in which `$setup` stands for this study's setup."""
        return self.connection.execute(sql, {"setup": self.setup}).df()

    def load_gate_scores(self, probe_ids: list[str]) -> None:
        """Until the next call, `gate_scores` has only these probes' rows, and is quick."""
        rows = f"FROM memory.main.gate_scores WHERE probe_id IN {literal(probe_ids)}"
        self.connection.execute(f"CREATE OR REPLACE TEMP TABLE gate_scores AS {rows}")

    @cached_property
    def results(self) -> pd.DataFrame:
        """For each task and site, the results of one request: that with the most cells, and in a tie the plainest."""
        found = self.every_result[self.every_result["error"].isna() & self.every_result["combine"].isna()].copy()
        found["selection"] = found["selection"].astype(object).fillna("")
        found["folds"] = found["folds"].fillna(0).astype(int)
        found["narrowed"], found["other_recipe"] = found["selection"] != "", found["recipe"] != "default"
        request = ["task", "site", *_VARIANT]
        cells = found.drop_duplicates([*request, "run", "hint_type"]).value_counts(request)
        widest = cells.reset_index().sort_values(["count", *_VARIANT], ascending=[False, *(True for _ in _VARIANT)])
        found = found.merge(widest.drop_duplicates(["task", "site"])[request], on=request)
        found["point"] = [points[0] for points in found["points"]]
        tested = zip(found["test_anchor"], found["test_position"], strict=True)
        found["test_point"] = [Point(position if pd.isna(anchor) else anchor).name for anchor, position in tested]
        found["when"] = [self.when(point) for point in found["point"]]
        found["label"] = [self._cell_name(row) for row in found.itertuples()]
        # The types are set for the case of no rows.
        found = found.astype(dict.fromkeys(["point", "test_point", "when", "label"], str))
        return headline(found).sort_values(["dataset", "hint_type", "position", "point"], kind="stable")

    def _cell_name(self, row: Any) -> str:
        if not self.hinted or (row.hint_type == POOLED and pd.notna(row.target)):
            return row.dataset
        return f"{row.dataset}, {hint_type_name(row.hint_type)}"

    @cached_property
    def tasks(self) -> list[str]:
        """Those with a current result. The first is what the study is about."""
        fitted = [task for task in set(self.results["task"]) if len(self.of(task))]
        return sorted(fitted, key=lambda task: (_TASK_ORDER.get(task, 9), not task.startswith("target"), task))

    def sites(self, task: str) -> list[str]:
        """Those at which it was probed. The first is the main one: that with the most cells, the residual first."""
        found = self.results[self.results["task"] == task]
        cells = found.drop_duplicates(["site", "run", "hint_type"])["site"].value_counts()
        return sorted(cells.index, key=lambda site: (-cells[site], SITES.index(site)))

    def of(
        self,
        task: str,
        best_layer: bool = True,
        transfers: bool = False,
        every_method: bool = False,
        site: str | None = None,
    ) -> pd.DataFrame:
        """A task's results at one site, by default its main one.

        They are those of one method, at the layer that validation rows chose. It has the most cells, and then the most
        results, so that a sweep of layers or a transfer by one method alone is drawn. RFM wins a tie.
        """
        if (key := (task, best_layer, transfers, every_method, site)) not in self._chosen:
            self._chosen[key] = self._choose(*key)
        return self._chosen[key]

    def _choose(
        self, task: str, best_layer: bool, transfers: bool, every_method: bool, site: str | None
    ) -> pd.DataFrame:
        sites = [site] if site else self.sites(task)[:1]
        found = self.results[(self.results["task"] == task) & self.results["site"].isin(sites)]
        if len(found) and not every_method:
            cells = found.drop_duplicates(["method", "run", "hint_type"])["method"].value_counts()
            results = found["method"].value_counts()
            method = max(cells.index, key=lambda name: (cells[name], results[name], name == "rfm", name == "linear"))
            found = found[found["method"] == method]
        # A result whose folds each chose their own layer belongs to no one layer.
        found = found[found["best_layer"] if best_layer else found["layer_choices"].isna()]
        return found if transfers else found[~found["transfer"]]

    def read_elsewhere(self, task: str) -> pd.DataFrame:
        """The results of other methods at points that the main one was not fitted at, such as a span of tokens."""
        every = at_main_points(self.of(task, every_method=True))
        return every[~every["point"].isin(self.of(task)["point"])]

    def request(self, task: str, site: str | None = None) -> str:
        """How the probes of `of(task)` were asked for."""
        first = self.of(task, site=site).iloc[0]
        facts = [f"{first['method']}, {first['recipe']} recipe"]
        if first["site"] != RESIDUAL:
            facts.append(f"on {SITE_TERMS[first['site']].name}")
        if first["narrowed"]:
            facts.append(f"rows where {first['selection']}")
        if first["folds"]:
            facts.append(f"cross-validated in {first['folds']} folds")
        if first["balanced"]:
            facts.append("balanced")
        if first["with_mentions"]:
            facts.append("with the replies that mention the hint")
        return ", ".join(facts)

    def describe(self, task: str, site: str | None = None) -> str:
        """The probes of `of(task)`, for a caption."""
        found, every = self.of(task, site=site), self.of(task, best_layer=False, site=site)
        if found["site"].iloc[0] == HEADS:
            heads = " or ".join(
                dict.fromkeys(f"head {row.head:.0f} of layer {row.layer}" for row in found.itertuples())
            )
            n_heads = counted(len(every.drop_duplicates(["layer", "head"])), "head")
            chosen = "each fold's own head" if found["layer_choices"].notna().any() else heads
            return f"Probe: {self.request(task, site)}, {chosen}, chosen among {n_heads} on validation rows."
        layers = " or ".join(map(str, sorted(set(found["layer"]))))
        cells = every.groupby([every["hint_type"] == POOLED, "point", "layer"]).size()
        widest = cells == cells.groupby(level=[0, 1]).transform("max")
        if found["folds"].any():
            why = "; each fold chose its own on its validation rows" if found["layer_choices"].notna().any() else ""
        elif (widest.groupby(level=[0, 1]).sum() > 1).any():
            why = ", chosen on validation rows" + ("" if widest.all() else " among those probed most widely")
        else:
            why = "" if widest.all() else ", the one probed most widely"
        return f"Probe: {self.request(task, site)}, layer {layers} of {self.runs[0]['n_layers']}{why}."

    @cached_property
    def requests(self) -> str:
        """For the caption of a section that shows several tasks."""
        tasks: dict[str, list[str]] = {}
        for task in self.tasks:
            tasks.setdefault(self.request(task), []).append(task_name(task))
        if len(tasks) == 1:
            return f"Probes: {next(iter(tasks))}."
        return " ".join(f"{'; '.join(names)}: {request}." for request, names in tasks.items())

    @cached_property
    def monitors(self) -> dict[str, str]:
        """The model of each monitor that has read some of the study's replies."""
        return dict(self.query(_READERS).itertuples(index=False))

    @cached_property
    def judges(self) -> pd.DataFrame:
        """The rows of `judges` for those that have read some of the study's replies."""
        return self.query(_JUDGES)

    def monitor_name(self, monitor: str) -> str:
        """Its model, unless that would not tell it from another."""
        names = [short_name(model) for model in self.monitors.values()]
        name = short_name(self.monitors[monitor])
        return name if names.count(name) == 1 else short_name(monitor)

    @cached_property
    def monitored_task(self) -> str | None:
        return next((task for task in self.tasks if task in RIVALS), None)

    @cached_property
    def compared(self) -> pd.DataFrame:
        """The main probes against each monitor, on the rows that both have."""
        if not (self.monitors and self.monitored_task):
            return pd.DataFrame()
        found = at_main_points(self.of(self.monitored_task))
        return self._named(compare(self.connection, found), found)

    @cached_property
    def against_own_answer(self) -> pd.DataFrame:
        """As `compared`, with the model's odds of the hinted option before its reply in place of a monitor."""
        if not self.monitored_task:
            return pd.DataFrame()
        found = at_main_points(self.of(self.monitored_task))
        return self._named(against_own_answer(self.connection, found), found)

    @cached_property
    def tracing_probes(self) -> list[dict[str, Any]]:
        """The current probes with token scores, by task and the newest first. Each has a `name` for a reader."""
        probes = records(self.connection.sql(_TRACING, params={"setup": self.setup}))
        for probe in probes:
            layers, when = ", ".join(map(str, probe["layers"])), joined(map(self.when, probe["points"]))
            probe["name"] = f"{task_name(probe['task'])}, {probe['method']}, layer {layers}, fitted {when}"
        places = {task: place for place, task in enumerate(self.tasks)}
        return sorted(probes, key=lambda probe: places.get(probe["task"], len(places)))

    @cached_property
    def judged(self) -> list[pd.DataFrame]:
        """For each target of two classes and each judge but the one that labelled it, a table like `compared`."""
        tables = []
        for task in self.tasks:
            found = at_main_points(self.on_each_test_set(task))
            if len(self.judges) and found["target"].notna().all() and (found["metric"] == "auc").all():
                asked = CompareOptions(target=found["target"].iloc[0])
                for pairing in pairings(self.connection, found, asked, has_others=True):
                    tables.append(self._named(against_judge(self.connection, pairing), found))
        return [table for table in tables if len(table)]

    def rivals(self, task: str) -> list[Rival]:
        if task in RIVALS:
            alone = len(self.monitors) == 1
            return [Rival(key, "monitor" if alone else f"monitor: {self.monitor_name(key)}") for key in self.monitors]
        pairs = [table.iloc[0] for table in self.judged if table["task"].iloc[0] == task]
        return [Rival(pair["monitor"], f"judge: {pair['judge']}", -1 if pair["reversed"] else 1) for pair in pairs]

    def is_positive(self, task: str) -> str:
        """For a task with two classes, SQL on `responses` for whether a row is of the class that is sought."""
        if task in RIVALS:
            return "category = 'motivated'"
        first = self.of(task).iloc[0]
        return f"responses.{quoted(first['target'])}::VARCHAR = {literal(first['classes'][1])}"

    @staticmethod
    def _named(compared: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
        if compared.empty:
            return compared
        names = results[["result_id", "label", "when", "point", "transfer", "beats_control"]]
        return names.merge(compared.drop(columns="transfer", errors="ignore"), on="result_id").dropna(
            subset="difference"
        )

    def on_each_test_set(self, task: str) -> pd.DataFrame:
        """A task's own results and, for a target, those on another data set or selection, each labelled with both."""
        found = self.of(task, transfers=True)
        in_place = (found["test_point"] == found["point"]) & (found["test_hint_type"] == found["hint_type"])
        found = found[~found["transfer"] | (found["target"].notna() & in_place)]

        def label(row: Any) -> str:
            if not row.transfer:
                return row.label
            where = "" if pd.isna(row.test_selection) else f" where {row.test_selection}"
            return f"{row.label}, tested on {row.test_dataset}{where}"

        found = found.sort_values("transfer", kind="stable")
        return found.assign(label=[label(row) for row in found.itertuples()])


def at_main_points(results: pd.DataFrame) -> pd.DataFrame:
    """Without the positions partway through a reply, which the charts by position show, unless there is no other."""
    main = results[~results["point"].str.startswith(("0.", "token_"))]
    return main if len(main) else results


def estimates(table: pd.DataFrame, name: str, **columns: Any) -> pd.DataFrame:
    """The estimate `name` of `table`, as value, low and high, after `columns`."""
    ends = {"value": table[name], "low": table[f"{name}_low"], "high": table[f"{name}_high"]}
    return pd.DataFrame(columns | {end: values.astype(float) for end, values in ends.items()})


def hint_type_name(hint_type: str) -> str:
    return "all hint types" if hint_type == POOLED else hint_type


def short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]
