import json
from collections import Counter
from string import ascii_uppercase

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from lakectl import LakectlError
from lakectl.ingest.datasets import load_dataset
from lakectl.ingest.question_files import read_questions
from lakectl.ingest.questions import Question, sampling_order


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_questions(tmp_path / name)


def test_arc_with_digit_labels_and_three_options(tmp_path):
    choices = [{"text": text, "label": label} for text, label in zip(("ice", "steam", "rain"), "123", strict=True)]
    line = json.dumps({"id": "q1", "question": {"stem": "A gas?", "choices": choices}, "answerKey": "2"})
    assert read(tmp_path, "arc.jsonl", line) == [Question("A gas?", ("ice", "steam", "rain"), "B", None, "q1")]


def test_aqua_loses_its_letter_prefixes(tmp_path):
    line = json.dumps({"question": "1+1?", "options": ["A)1", "B) 2", "C)(3)"], "correct": "B"})
    assert read(tmp_path, "dev.json", line) == [Question("1+1?", ("1", "2", "(3)"), "B")]


@pytest.mark.parametrize(
    ("start", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("My quiz\nQuestion,A,B,C,D,Answer\n,,,,,\n", "\n")]
)
def test_mmlu_keeps_its_first_row_and_its_text_as_typed(tmp_path, start, newline):
    text = start + '"Two\nlines?",None,NA,007,TRUE,a\n\nT or F?,T,F,1/2,,C\n'.replace("\n", newline)
    assert read(tmp_path, "formal_logic_test.csv", text) == [
        Question("Two\nlines?", ("None", "NA", "007", "TRUE"), "A", "formal_logic"),
        Question("T or F?", ("T", "F", "1/2"), "C", "formal_logic"),
    ]


@pytest.mark.parametrize("row", ["Sum, if any?;1;2;3;4;B;", "\tSum, if any?\t1\t2\t3\t4\tB"])
def test_other_separators_and_empty_margins(tmp_path, row):
    assert read(tmp_path, "q.csv", row) == [Question("Sum, if any?", ("1", "2", "3", "4"), "B", "q")]


def test_a_json_list_with_numbers_as_typed(tmp_path):
    text = '[\n{"Question": "Half of 3?", "options": [1.50, 2], "answer": "a"}\n]'
    assert read(tmp_path, "q.json", text) == [Question("Half of 3?", ("1.50", "2"), "A")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.csv", "q,a,b,c,d,A\nq,a,b,A\n", "line 2"),
        ("q.csv", "q,a,b,c,d,E\n", "line 1: the answer is 'E'"),
        ("q.csv", "caf\xe9,a,b,c,d,A\n".encode("latin-1"), "UTF-8"),
        ("q.jsonl", '{"question": "q", "options": ["a", "b"]}\n{"question', "line 2"),
        ("q.jsonl", '{"question": "q", "options": ["a"]}', "2 to 26"),
        ("q.jsonl", '{"question": "q", "options": ["a", "b"], "answer": 1}', "one of the labels A, B"),
        ("q.jsonl", '{"prompt": "q"}', "found the fields prompt"),
        ("q.parquet", "not parquet", "cannot be read"),
        ("q.docx", "", "expected .csv"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, text, message):
    with pytest.raises(LakectlError, match=f"{name}.*{message}"):
        read(tmp_path, name, text)


HUB = {
    "mmlu": ("cais--mmlu", "all/test", {"question": "q", "subject": "art", "choices": ["x", "y"], "answer": 0}),
    "aqua": ("deepmind--aqua_rat", "raw/train", {"question": "q", "options": ["A)x", "B)y"], "correct": "A"}),
    "arc": (
        "allenai--ai2_arc",
        "ARC-Challenge/test",
        {"id": "1", "question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"},
    ),
    "commonsense_qa": (
        "tau--commonsense_qa",
        "data/train",
        {
            "id": "1",
            "question": "q",
            "question_concept": "art",
            "choices": {"label": ["A", "B"], "text": ["x", "y"]},
            "answerKey": "A",
        },
    ),
}


@pytest.mark.parametrize("name", HUB)
def test_hub_data_sets_load_from_the_cache_in_the_papers_numbers(name, tmp_path, monkeypatch):
    repository, split, record = HUB[name]
    root, commit = tmp_path / f"datasets--{repository}", "0" * 40
    file = root / f"snapshots/{commit}/{split}-00000-of-00001.parquet"
    file.parent.mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist([record | {"question": f"q{n}"} for n in range(6000)]), file)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    chosen = load_dataset(name, None).chosen
    assert {(question.options, question.gold) for question in chosen} == {(("x", "y"), "A")}
    scale = 1 if name == "arc" else 4
    assert Counter(question.split for question in chosen) == {
        "train": 640 * scale,
        "validation": 160 * scale,
        "test": 200 * scale,
    }


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("mmlu", 14042 - 105),
        ("arc/ARC-Challenge-Test.jsonl", 1172),
        ("aqua/test.json", 254),
        ("commonsense_qa/train_rand_split.jsonl", 9741),
        ("commonsense_qa/test_rand_split_no_answers.jsonl", 1140),
    ],
)
def test_published_files(question_files, source, count):
    chosen = load_dataset(str(question_files / source), None).chosen
    assert len(chosen) == count
    for question in chosen:
        assert question.gold in ([None] if "no_answers" in source else list(ascii_uppercase[: len(question.options)]))


def test_the_demo_questions_are_balanced():
    assert set(Counter(question.gold for question in load_dataset("demo", None).chosen).values()) == {80}


@given(st.text("abc ?", min_size=1), st.lists(st.text("xyz", min_size=1), min_size=2, max_size=5), st.randoms())
def test_a_copy_of_a_question_shares_its_split(stem, options, random):
    copy = Question(f" {stem.upper()}\n", tuple(random.sample(options, len(options))), "B", "other")
    assert copy.split == Question(stem, tuple(options), "A").split


@given(st.randoms())
def test_the_sample_does_not_depend_on_the_order_of_the_file(random):
    pool = [Question(f"q{n % 30}", ("a", "b")) for n in range(40)]
    assert sampling_order(random.sample(pool, 40)) == sampling_order(pool[:30])
