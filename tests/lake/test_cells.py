"""The columnar handling of the user's columns, against plain Python."""

import random

import pyarrow as pa
import pytest

from lakectl.lake.catalog import cells
from lakectl.lake.catalog.cells import TEXT, Cells, History, telling_texts
from lakectl.lake.catalog.column_types import ambiguous_numbers, read_column

KINDS = [
    ["0", "1", "7", "12", "-345", "123456789012345", "1234567890123456", "007", "+5"],
    ["1.0", "0.0", "5.0", "0.5", "1.00", "0.123", "1234.567", "-2.25", "1e-05", "-infinity", "1.5e+100"],
    ["1.234", "-12.345", "1,234", "0,5", "1.234,5", "1 234"],
    ["true", "False", "yes", "Yes", "NO", "NA", "#VALUE!", None],
    ["a longer remark", "123456789012345x", "short", "two\nlines of text"],
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(cells, "_PIECE_BYTES", 60)


def test_a_few_texts_give_the_type_that_all_would():
    draw = random.Random(0)
    for _ in range(1000):
        pool = [text for kind in draw.sample(KINDS, draw.randint(1, 2)) for text in draw.sample(kind, 2)]
        texts = draw.choices(pool, k=8)
        few = telling_texts(pa.chunked_array([texts[:3], texts[3:]], TEXT))
        assert read_column(few) == read_column(texts)
        assert bool(ambiguous_numbers(few)) == bool(ambiguous_numbers(texts))
    assert len(telling_texts(pa.chunked_array([[f"{n}.25" for n in range(1000)]], TEXT))) == 1


def test_a_value_is_stored_as_its_cells_own_history_says():
    draw = random.Random(0)
    for _ in range(60):
        history, past = History(), {name: [] for name in "abcd"}
        for from_ingest in draw.choices([True, False], k=6):
            given = {name: draw.choice(["x", "y", None]) for name in draw.sample("abcd", 3)}
            expected = {name: value for name, value in given.items() if is_stored(value, past[name], from_ingest)}
            new, shows = history.replaced_by(Cells.of(given), from_ingest)
            assert new.as_dict() == expected
            assert shows == any(value != (past[name] or [(None,)])[-1][0] for name, value in expected.items())
            history.add(pa.record_batch({"id": list(expected), "value": list(expected.values())}), from_ingest)
            for name, value in expected.items():
                past[name].append((value, from_ingest))
        assert history.newest().as_dict() == {name: some[-1][0] for name, some in past.items() if some}


def is_stored(value, past, from_ingest):
    if not from_ingest or (past and past[-1][1]):
        return not past or value != past[-1][0]
    return value is not None and (value, True) not in past
