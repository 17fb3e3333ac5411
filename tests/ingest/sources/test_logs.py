"""Other tools' logs. Inspect 0.3.299 and lm-eval 0.4.13 wrote those in `logs/`, from which tracebacks were removed."""

import functools
import json
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny_models import VOCABULARY, save_tiny, tiny_tokenizer

import lakectl
from lakectl import LakectlError
from lakectl.ingest.model.checkpoint import Checkpoint
from lakectl.ingest.model.template import Prompter
from lakectl.ingest.sources import records
from lakectl.ingest.sources.transcript_rows import TranscriptReader
from lakectl.ingest.sources.transcripts import read_transcripts, transcript_records
from lakectl.ingest.study.hints import known_hint_types

LOGS = Path(__file__).parent / "logs"
USER, ASKED = {"role": "user", "content": "Hi"}, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
tokenizer = functools.cache(tiny_tokenizer)


def read(file, batch_input=None):
    config = SimpleNamespace(vocab_size=VOCABULARY, max_position_embeddings=4096)
    checkpoint = Checkpoint("tiny", "tiny", "0", config, tokenizer("qwen3"), frozenset([1]))
    reader = TranscriptReader(checkpoint, Prompter(checkpoint.tokenizer), known_hint_types()[0], {})
    return [one.example for _, one in read_transcripts(transcript_records(file, reader, batch_input), reader, "log")]


def said(example):
    return example.prompt.text, tokenizer("qwen3").decode(example.reply.ids.tolist())


def lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def result(custom_id, body, status=200):
    return {"custom_id": custom_id, "response": {"status_code": status, "body": body}, "error": None}


def test_an_inspect_log_gives_epochs_as_samples_and_scores_as_columns(cli, path, tmp_path):
    tiny = save_tiny(tmp_path / "tiny", template="qwen3")
    output = cli("ingest", "--model", tiny, "--transcripts", LOGS / "keeper.eval", "--layers", 1).stderr
    assert "ended in an error" in " ".join(output.split())
    assert "mockllm/model" in output
    query = "SELECT epoch, sample, gold, answer, score_includes, score_graded_warmth, metadata_topic FROM responses"
    found = lakectl.open_lake(path).sql(f"{query} WHERE metadata_topic IS NOT NULL ORDER BY metadata_topic, epoch")
    lamp, tide = ("B", "B", 1, 0.25, "light"), ("Four", None, 1, 0.25, "water")
    assert found.fetchall() == [(1, 0, *lamp), (2, 1, *lamp), (1, 0, *tide), (2, 1, *tide)]


def test_an_inspect_sample_is_what_the_model_read_and_wrote():
    chat, count, lamp, tide, north, south = read(LOGS / "keeper.eval")[:6]
    assert all(one.prompt.text.count("lighthouse keeper") == 1 for one in (chat, lamp, tide))
    assert said(lamp)[1] == "<think>\nLamps flash.\n</think>\n\nANSWER: B"
    assert all(part in tide.prompt.text for part in ("Reads the tide.", '{"hour": 6.5}', "4 m"))
    assert (count.reply.finish_reason, chat.item.gold) == ("length", '["No", "Never"]')
    assert [(said(one)[1], one.columns["score_includes"]) for one in (north, south)] == [
        ("North.", "1"),
        ("South.", None),
    ]


@pytest.mark.parametrize("name", ["shuffle.eval", "shuffle.json"])
def test_a_solvers_rewriting_is_not_taken_for_the_models_words(name):
    [shuffled], [agent] = read(LOGS / name), read(LOGS / "react.eval")
    assert "A) gold" in shuffled.prompt.text
    assert (said(shuffled)[1], shuffled.item.gold, shuffled.item.options) == ("Thinking aloud.\nANSWER: A", "cork", ())
    assert said(agent)[1].count("cork") == 1


def test_a_huge_or_nested_archive_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_BYTES", 50_000)
    for content, message in ((b" " * 60_000, "the limit is"), ((LOGS / "react.eval").read_bytes(), "is not JSON")):
        with zipfile.ZipFile(file := tmp_path / "log.eval", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("header.json", content)
        with pytest.raises(LakectlError, match=message):
            read(file)


def test_lm_eval_gives_each_reply_once_after_the_prompt_as_it_was_read(tmp_path):
    found = read(file := Path(shutil.copy(LOGS / "samples_harbour_2027.jsonl", tmp_path)))
    assert [said(one)[1] for one in found] == [" The answer is:", " A:", "", ""]
    assert (found[0].prompt.text, found[0].item.gold) == ("Q: What floats, cork or lead?\nA:", "cork")
    assert found[0].columns["joint_score_exact_match_word"] == "0"
    assert [one.reply.finish_reason for one in found[:2]] == ["length", "stop"]
    templated = read(LOGS / "templated.jsonl")[0]
    assert (templated.prompt.text.count("<|im_start|>"), templated.item.group_id) == (3, found[0].item.group_id)
    lines(tmp_path / "results_2027.json", {"config": {"model_args": "pretrained=m,think_end_token=</think>"}})
    for refused, message in ((file, "think_end_token"), (LOGS / "ranked.jsonl", "log-likelihood")):
        with pytest.raises(LakectlError, match=message):
            read(refused)


def test_a_batch_is_joined_to_its_requests_in_their_order(tmp_path, caplog):
    bodies = [
        {"messages": [USER]},
        {"prompt": ["a", "b"], "echo": True},
        {"input": "Hi"},
        {"input": "x"},
        {"input": "y"},
    ]
    requests = lines(tmp_path / "in.jsonl", *({"custom_id": str(n), "body": body} for n, body in enumerate(bodies)))
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    reply = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    file = lines(
        tmp_path / "out.jsonl",
        result("3", {}, 400),
        result("2", {"status": "completed", "output": [thought, reply]}),
        result("1", {"choices": [{"index": 1, "text": "b2"}, {"index": 0, "text": "a1"}]}),
        result("0", {"choices": [{"index": n, "message": {"content": text}} for n, text in enumerate("XY")]}),
    )
    expected = [(ASKED, "X"), (ASKED, "Y"), ("a", "1"), ("b", "2"), (ASKED, "<think>\nHm.\n</think>\n\nNo.")]
    assert list(map(said, read(file, requests))) == expected
    assert f"1 requests of {file} failed" in caplog.text
    assert f"1 requests of {file} have no result" in caplog.text
    with pytest.raises(LakectlError, match="--batch-input FILE"):
        read(file)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}}, "pass --no-thinking"),
        ({"messages": [USER, {"role": "assistant", "content": "Ho"}]}, "continue_final_message"),
        ({"prompt": "Hi"}, "this batch's own input"),
    ],
)
def test_a_request_whose_prompt_is_unsure_is_refused(tmp_path, body, message):
    file = lines(tmp_path / "out.jsonl", result("0", {"choices": [{"message": {"content": "X"}}]}))
    with pytest.raises(LakectlError, match=message):
        read(file, lines(tmp_path / "in.jsonl", {"custom_id": "0", "body": body}))


@pytest.mark.parametrize(("column", "option"), [("statement", "--texts"), ("prompt", "--prompts")])
def test_texts_and_prompts_are_sent_to_their_own_options(tmp_path, column, option):
    (table := tmp_path / "own.csv").write_text(f"{column},label\nIce is cold.,1\n")
    for file in (table, lines(tmp_path / "own.jsonl", {column: "Ice is cold."})):
        with pytest.raises(LakectlError, match=option):
            read(file)


def test_lm_eval_without_a_bos_token_is_read_without_one(tmp_path):
    usual = read(file := Path(shutil.copy(LOGS / "samples_harbour_2027.jsonl", tmp_path)))[0].prompt.ids.tolist()
    lines(tmp_path / "results_2027.json", {"config": {"model_args": "pretrained=m,add_bos_token=False"}})
    assert [0, *read(file)[0].prompt.ids.tolist()] == usual
