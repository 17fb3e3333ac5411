"""The replies that a probe may use, with their labels and splits, and whether there are enough."""

import functools
from collections import Counter
from dataclasses import dataclass, field, replace

import pandas as pd

from ...errors import LakectlError
from ...lake.catalog.task_names import POOLED
from ...lake.runs import digest
from .folds import deal, with_splits
from .tasks import Task

SPLITS = ("train", "validation", "test")
OWN_COLUMNS = ["label", "split"]
_LEAST_ROWS = {"train": 5, "validation": 2, "test": 5}  # of each of two classes; a regression needs twice as many
ALL_ROWS = "all"  # the rows of a regression are counted as one class of this name
_FIXES = {
    "cut_off": "ingest with a higher --max-new-tokens",
    "mentions": "pass --include-mentions",
    "seen_in_training": "test on questions and groups that the probe was not fitted on",
}


@dataclass(frozen=True)
class Population:
    """The rows of one task, before it is known where they are read."""

    run: str
    task: Task
    hint_type: str
    where: str | None
    balance: bool
    include_mentions: bool
    folds: int | None = None


@dataclass(frozen=True, eq=False)
class TaskRows:
    """Some of a run's replies, each with a label and a split. Binary labels are 1 for the positive class.

    A sweep plans dozens of these for each run, so they share its `replies` and hold only what is their own.
    """

    task: Task
    replies: pd.DataFrame
    own: pd.DataFrame  # `label` and `split`, for some of the index of `replies`
    lost: dict[str, dict[str, int]]  # class -> reason -> rows
    # The groups and questions on the training side of the request, with those whose rows were lost.
    reserved: pd.DataFrame | None = None
    n_folds: int | None = None  # if it is set, `own` has a `fold`, and no row's split is "test"
    _unseen: dict[tuple[TaskRows, bool], TaskRows] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def cross_validated(cls, rows: TaskRows, n_folds: int) -> TaskRows:
        """Its own splits are those of the probe that is stored, which learns from every fold."""
        dealt = replace(rows, own=rows.own.assign(fold=deal(rows.columns("group_id"), n_folds)))
        return replace(dealt._split_anew(False), n_folds=n_folds)

    def columns(self, *names: str) -> pd.DataFrame:
        """These columns of the replies, and its own."""
        return self.replies.loc[self.own.index, list(names)].assign(**self.own)

    @property
    def table(self) -> pd.DataFrame:
        """A copy of the rows with all their columns."""
        return self.columns(*self.replies.columns)

    @property
    def splits(self) -> dict[str, pd.DataFrame]:
        """`table` by split."""
        return _split_tables(self)

    def only(self, *splits: str) -> TaskRows:
        return replace(self, own=self.own[self.own["split"].isin(splits)])

    @functools.cached_property
    def folds(self) -> list[TaskRows]:
        """For each fold, the same rows with that fold as their test split."""
        return [self._split_anew(self.own["fold"] == fold) for fold in range(self.n_folds or 0)]

    def _split_anew(self, is_test: pd.Series | bool) -> TaskRows:
        own = with_splits(self.columns("group_id"), is_test).drop(columns="group_id")
        return replace(self, own=own, n_folds=None)

    @functools.cached_property
    def tested(self) -> TaskRows:
        """The rows as their own result counts them. Cross-validation tests every one."""
        return replace(self, own=self.own.assign(split="test"), n_folds=None) if self.n_folds else self

    @functools.cached_property
    def counts(self) -> dict[str, dict[str, int]]:
        """Split -> class -> rows."""
        return {split: self._count(self._labels(split)) for split in SPLITS}

    def _labels(self, split: str) -> pd.Series:
        return self.own.loc[self.own["split"] == split, "label"]

    def _count(self, labels: pd.Series) -> dict[str, int]:
        if self.task.numeric:
            return {ALL_ROWS: len(labels)}
        found = Counter(labels.tolist())
        if self.task.binary:
            return {self.task.positive: found[1], self.task.negative_class: found[0]}
        return dict(sorted(found.items()))

    @functools.cached_property
    def _n_groups(self) -> int:
        return self.columns("group_id")["group_id"].nunique()

    @functools.cached_property
    def training_fingerprint(self) -> str:
        return self._fingerprint("train", "validation")

    @functools.cached_property
    def test_fingerprint(self) -> str:
        return self._fingerprint("test")

    def _fingerprint(self, *splits: str) -> str:
        tables = (self.only(split).columns("response_id") for split in splits)
        return digest(
            [list(zip(table["response_id"].tolist(), table["label"].tolist(), strict=True)) for table in tables]
        )

    def unseen_by(self, fitted_on: TaskRows, whole: bool) -> TaskRows:
        """As a test set for a probe on `fitted_on`, without the groups and questions that are on its training side.

        `whole` takes the rows of every split. Otherwise only the test split is taken.
        """
        if (fitted_on, whole) not in self._unseen:
            assert fitted_on.reserved is not None
            used, table = fitted_on.reserved, self.columns("group_id", "question_id")
            if whole:
                table = table.assign(split="test")
            seen = table["group_id"].isin(used["group_id"]) | table["question_id"].isin(used["question_id"])
            seen &= table["split"] == "test"
            lost = {name: dict(reasons) for name, reasons in self.lost.items()}
            for name, count in self._count(table.loc[seen, "label"]).items():
                if count:
                    lost.setdefault(name, {})["seen_in_training"] = count
            self._unseen[fitted_on, whole] = TaskRows(self.task, self.replies, table.loc[~seen, OWN_COLUMNS], lost)
        return self._unseen[fitted_on, whole]

    def check(self, *splits: str) -> None:
        """Raise unless these splits have the rows that a probe needs, and each fold has too."""
        if self.task.target and "train" in splits and len(self.own) > 1 and self._n_groups == 1:
            raise LakectlError(
                f"All {len(self.own):,} rows for {self.task.name} are in one group, so they cannot be split or "
                "resampled. Replies to one prompt are one group, so one prompt puts all rows in one group. "
                "Name another with `--column group=NAME` at ingest."
            )
        if not self.n_folds:
            self._check_counts({split: _LEAST_ROWS[split] for split in splits}, self.task.name, None)
            return
        if self._n_groups < self.n_folds:
            raise LakectlError(
                f"{self.task.name} has {self._n_groups} groups, too few for {self.n_folds} folds. "
                "Lower --folds, or add rows."
            )
        self._check_counts({split: _LEAST_ROWS[split] for split in SPLITS[:2]}, self.task.name, None)
        for number, fold in enumerate(self.folds, 1):
            fold._check_counts(_LEAST_ROWS | {"test": 1}, f"fold {number} of {self.task.name}", "change --folds")

    def _check_counts(self, least: dict[str, int], what: str, own_fix: str | None) -> None:
        splits = list(least)
        if self.task.numeric:
            enough = all(
                self.counts[split][ALL_ROWS] >= 2 * least[split] and self._labels(split).nunique() > 1
                for split in splits
            )
            needed = f"A regression needs {', '.join(f'{2 * n} {split}' for split, n in least.items())} rows that vary"
        else:
            enough = all(sum(n >= least[split] for n in self.counts[split].values()) >= 2 for split in splits)
            needed = f"Two classes each need {', '.join(f'{n} {split}' for split, n in least.items())} rows"
        if enough:
            return
        found = "; ".join(
            f"{split}: {', '.join(f'{n} {name}' for name, n in self.counts[split].items()) or 'none'}"
            for split in splits
        )
        reasons = {reason for by_reason in self.lost.values() for reason in by_reason}
        fixes = ["Ingest more rows" if self.task.target else "Ingest more --questions"]
        fixes.append("loosen --where (which must not pick a split)")
        if not self.task.target:
            fixes.append(f"use --hint-type {POOLED}")
        if own_fix or len(splits) == len(SPLITS):
            fixes.append(own_fix or "cross-validate with --folds 5")
        if self.task.by_category and reasons & {"unparsed", "cut_off"}:
            fixes.append("ingest with --force-answer")
        fixes += [fix for reason, fix in _FIXES.items() if reason in reasons]
        raise LakectlError(f"Too few rows for {what} ({found}). {needed}. {', '.join(fixes[:-1])}, or {fixes[-1]}.")


@functools.lru_cache(maxsize=8)
def _split_tables(rows: TaskRows) -> dict[str, pd.DataFrame]:
    """Only those of the rows in use are kept, since all of a sweep's would be many copies of the lake's rows."""
    return {split: rows.only(split).table for split in SPLITS}


forget_tables = _split_tables.cache_clear
