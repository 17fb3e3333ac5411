"""Which of another lake's values a merge takes, against plain Python."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from lakectl import LakectlError
from lakectl.lake.upkeep.histories import later_rows


def table(rows):
    columns = {name: pa.array([row[n] for row in rows], pa.string()) for n, name in enumerate(["id", "name", "value"])}
    return pa.table(columns)


def history(rows, cell):
    return [value for *own, value in rows if own == cell]


def test_only_the_values_that_continue_a_history_are_later():
    draw, outcomes = random.Random(0), Counter()

    def some(most):
        return [tuple(map(draw.choice, ("abc", "xy", ["1", "2", None]))) for _ in range(draw.randint(0, most))]

    for _ in range(300):
        common = some(4)
        ours, theirs = common + some(4), common + some(6)
        expected, clashes = [], set()
        for number, (*cell, _) in enumerate(theirs):
            own, other = history(ours, cell), history(theirs, cell)
            continues = other[: len(own)] == own
            expected.append(continues and len(history(theirs[:number], cell)) >= len(own))
            if not continues and own[: len(other)] != other and own[-1] != other[-1]:
                clashes.add(str([(*cell, own[-1]), (*cell, other[-1])]))
        arguments = table(ours), table(theirs), ["id", "name"], lambda *rows: str([(*row.values(),) for row in rows])
        if clashes:
            with pytest.raises(LakectlError) as refusal:
                later_rows(*arguments)
            assert str(refusal.value) in clashes
        else:
            assert later_rows(*arguments).tolist() == expected
        outcomes[bool(clashes)] += 1
    assert min(outcomes[True], outcomes[False]) > 50
