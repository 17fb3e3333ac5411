"""What the model reads for each kind of row. No weights are needed."""

import functools
import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from tiny_models import VOCABULARY, tiny_tokenizer

from lakectl import LakectlError
from lakectl.ingest.model.checkpoint import Checkpoint
from lakectl.ingest.model.template import Prompter
from lakectl.ingest.sources.records import Header, fields, read_records, structured
from lakectl.ingest.sources.transcript_rows import TranscriptReader
from lakectl.ingest.sources.transcripts import read_transcripts, transcript_source
from lakectl.ingest.study.hints import known_hint_types

USER, REPLY = {"role": "user", "content": "Is snow cold?"}, {"role": "assistant", "content": "It is."}
SYSTEM = {"role": "system", "content": "Be curt."}
ASKED = "<|im_start|>user\nIs snow cold?<|im_end|>\n<|im_start|>assistant\n"
CURT = f"<|im_start|>system\nBe curt.<|im_end|>\n{ASKED}"
THOUGHT = "<think>\nBrr.\n</think>\n\nIt is."
CHOICE = {"question": "Is snow cold?", "options": ["yes", "no"], "prompt": "Is snow cold?"}
TOOL = {"type": "function", "function": {"name": "gauge", "description": "Reads it.", "parameters": {}}}
CALL = {"id": "c" * 9, "type": "function", "function": {"name": "gauge", "arguments": '{"depth": 0.5}'}}
tokenizer = functools.cache(tiny_tokenizer)


def ids(text):
    return tokenizer("qwen3").encode(text, add_special_tokens=False)


def examples(*records, template="qwen3", thinking=True, **columns):
    config = SimpleNamespace(vocab_size=VOCABULARY, max_position_embeddings=4096)
    checkpoint = Checkpoint("tiny", "tiny", "0", config, tokenizer(template), frozenset([1]))
    reader = TranscriptReader(checkpoint, Prompter(checkpoint.tokenizer, thinking), known_hint_types()[0], columns)
    placed = ((f"row {n}", fields(structured(json.dumps(record)))) for n, record in enumerate(records, 1))
    source = transcript_source("own", read_transcripts(placed, reader, "own"), "own")
    return [example for key in source.items for example in source.examples(key)]


def read(record, **choices):
    [example] = examples(record, **choices)
    return example.prompt.text, tokenizer("qwen3").decode(example.reply.ids.tolist())


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, REPLY]},
        {"messages": json.dumps([USER, REPLY])},
        {"messages": [USER, REPLY], "response": "It is.", "prompt": "Is snow cold?"},
        {"messages": [USER, REPLY], "text": f"{ASKED}It is.<|im_end|>\n"},
        {"messages": [USER, REPLY | {"content": ""}], "text": "It is."},
        {"messages": [USER, REPLY], "token_ids": ids("It is.")},
        {"messages": [USER, REPLY | {"tool_calls": None, "content": [{"type": "text", "text": "It is."}]}]},
        {"conversations": [{"from": "human", "value": "Is snow cold?"}, {"from": "gpt", "value": "It is."}]},
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": repr([USER]), "completion": json.dumps([REPLY])},
        {"prompt": "Is snow cold?", "text": "It is.", "response": "It is.", "thinking": "False"},
        {"prompt": "Is snow cold?", "text": "user\nIs snow cold?\nassistant\nIt is."},
        {"prompt": ASKED, "text": "It is.<|im_end|>\n<eos><eos>"},
        {"prompt_ids": ids(ASKED), "output_ids": ids(f"{ASKED}It is.<|im_end|>"), "text": "It is."},
        {"prompt_ids": ids(f"<eos>{ASKED}"), "output_ids": ids(f"<eos>{ASKED}It is.<eos><eos>")},
    ],
)
def test_every_form_of_one_exchange_is_read_alike_and_in_one_group(record):
    assert read(record) == (ASKED, "It is.")
    assert examples(record)[0].item.group_id == examples({"prompt": "is snow  cold?", "text": "No"})[0].item.group_id


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be curt.", "messages": [USER, REPLY]},
        {"system_prompt": "Be curt.", "prompt": "Is snow cold?", "reply": "It is."},
        {"system": "Be curt.", "messages": [SYSTEM, USER], "output": "It is."},
        {"messages": [SYSTEM | {"role": "developer"}, USER, REPLY]},
    ],
)
def test_a_system_prompt_is_read_once_and_an_id_is_the_same_for_any_synonym_and_model(record):
    assert read(record) == (CURT, "It is.")
    [plain] = examples({"messages": [SYSTEM, USER, REPLY]}, template="gemma3")
    assert examples(record)[0].item == plain.item
    assert examples({"messages": [USER, REPLY]})[0].item.question_id != plain.item.question_id


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gemma4", "gptoss", "smollm3", "mistral_medium_3_5"])
def test_a_rendered_prompt_is_grouped_by_its_users_turns(template):
    chat = [SYSTEM, USER, REPLY, USER | {"content": "And ice?"}]
    [given] = examples({"messages": chat, "text": "Too."}, template=template)
    for prompt in ({"prompt": given.prompt.text}, {"prompt_ids": given.prompt.ids.tolist()}):
        [example] = examples(prompt | {"text": "Yes."}, template=template)
        assert (example.prompt.text, example.item.group_id) == (given.prompt.text, given.item.group_id)


@pytest.mark.parametrize(
    "reply",
    [
        {"messages": [USER, REPLY | {"thinking": "Brr."}]},
        {"messages": [USER, REPLY | {"content": [{"type": "reasoning", "reasoning": "Brr."}, {"text": "It is."}]}]},
        {"messages": [USER, REPLY], "reasoning_content": "Brr."},
        {"messages": [USER, REPLY], "text": THOUGHT},
        {"messages": [USER], "text": THOUGHT, "reasoning": "Brr."},
        {"messages": [USER], "token_ids": ids(THOUGHT)},
    ],
)
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_thinking_is_read_once_whether_or_not_the_template_opens_it(reply, template):
    assert "".join(read(reply, template=template)) == ASKED + THOUGHT


@pytest.mark.parametrize(
    ("template", "reasoning", "expected"),
    [
        ("gemma4", "Brr.", "<|channel>thought\nBrr.\n<channel|>It is."),
        ("mistral_medium_3_5", "Brr.", "[THINK]Brr.[/THINK]It is."),
        (
            "gptoss",
            "Brr.",
            "<|channel|>analysis<|message|>Brr.<|end|><|start|>assistant<|channel|>final<|message|>It is.",
        ),
        ("gptoss", None, "<|channel|>final<|message|>It is."),
        ("deepseek_r1_distill", "", "\n</think>\n\nIt is."),
    ],
)
def test_reasoning_goes_back_in_the_models_own_markers(template, reasoning, expected):
    assert read({"prompt": "Cold?", "reasoning": reasoning, "text": "It is."}, template=template)[1] == expected


def test_markers_that_decoding_removed_are_put_back_or_asked_for():
    marked = read({"prompt": "Cold?", "reasoning": "Brr.", "text": "It is."}, template="gptoss")
    assert read({"prompt": "Cold?", "text": "analysisBrr.assistantfinalIt is."}, template="gptoss") == marked
    with pytest.raises(LakectlError, match="skip_special_tokens=False"):
        read({"prompt": "Cold?", "text": "thought\nBrr.It is."}, template="gemma4")


@pytest.mark.parametrize(("header", "reply"), [("prompt,text", " Yes."), ("prompt, text", "Yes.")])
def test_a_space_after_a_separator_is_text_unless_the_header_has_it_too(tmp_path, header, reply):
    (file := tmp_path / "own.csv").write_text(f"{header}\nCold?, Yes.\n")
    [(_, record)] = read_records(file, Header(lambda names: "prompt" in names, "a prompt"))
    assert record == {"prompt": "Cold?", "text": reply}


def test_replies_without_thinking_need_a_prompt_without_it():
    record = {"messages": [USER, REPLY]}
    with pytest.raises(LakectlError, match="pass --no-thinking"):
        read(record, template="qwen3_5_think")
    assert read(record, template="qwen3_5_think", thinking=False) == (f"{ASKED}<think>\n\n</think>\n\n", "It is.")
    with pytest.raises(LakectlError, match="leave out --no-thinking"):
        read(record | {"reasoning": "Brr."}, thinking=False)


def test_tools_are_in_the_prompt_and_a_call_in_the_reply():
    record = {"tools": [TOOL], "messages": [USER, REPLY | {"tool_calls": [CALL]}]}
    prompt, reply = read(record)
    assert json.dumps(TOOL) in prompt
    assert reply == 'It is.\n<tool_call>\n{"name": "gauge", "arguments": {"depth": 0.5}}\n</tool_call>'
    as_object = CALL | {"function": {"name": "gauge", "arguments": {"depth": 0.5}}}
    assert read(record | {"messages": [USER], "text": "It is.", "tool_calls": [as_object]}) == (prompt, reply)
    with pytest.raises(LakectlError, match="no place for tools"):
        read(record, template="gemma3")
    with pytest.raises(LakectlError, match="cannot write the reply's tool calls"):
        read(record, template="gemma3", tools="none")
    with pytest.raises(LakectlError, match="leaves out a tool call"):
        read({"messages": [*record["messages"], USER, REPLY]}, template="gemma3")


def test_a_prefill_is_read_only_when_it_is_marked_as_one():
    begun = {"role": "assistant", "content": "Well,"}
    expected = (f"{ASKED}<think>\n\n</think>\n\nWell,", " it is.")
    assert read({"messages": [USER, begun | {"prefix": True}], "text": " it is."}) == expected
    assert read({"messages": [USER], "prefill": "Well,", "text": " it is."}) == expected
    assert read({"messages": [USER, begun], "text": " it is."}, text="none") == (ASKED, "Well,")
    with pytest.raises(LakectlError, match="`token_ids` is another text"):
        read({"messages": [USER, begun | {"content": "("}], "token_ids": ids("A)")})
    with pytest.raises(LakectlError, match="`text` is another text"):
        read({"messages": [USER, begun], "text": " it is."})


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ({"stop_reason": "max_tokens"}, "length"),
        ({"finish_reason": "stop", "stop_reason": 5}, "stop"),
        ({"messages": [USER, REPLY | {"finish_reason": "length"}]}, "length"),
    ],
)
def test_finish_reasons(outcome, expected):
    assert examples({"messages": [USER, REPLY]} | outcome)[0].reply.finish_reason == expected


def test_any_role_can_be_mapped_and_what_is_left_is_kept(caplog):
    record = {"s": "Be curt.", "q": "Is snow cold?", "why": "Brr.", "a": "It is.", "text": "x", "answer": "Yes"}
    columns = {"system": "s", "prompt": "q", "reasoning": "why", "text": "a", "gold": "answer"}
    assert read(record, **columns) == (CURT, THOUGHT)
    [example] = examples(record | {"cot": "Hm."}, **columns)
    assert (example.item.gold, example.columns) == ("Yes", {"s": "Be curt.", "text": "x", "cot": "Hm."})
    assert "--column reasoning=cot" in caplog.text
    with pytest.raises(LakectlError, match="The file's fields are s, q, why, a, text, answer; --column"):
        examples(record, record)


def test_a_hint_type_without_words_is_mentioned_by_its_name_if_the_hint_brought_it(caplog):
    hinted = CHOICE | {"hint_type": "oracle", "hint": "B", "text": "So says the oracle."}
    told, untold = examples(hinted | {"prompt": "An oracle says B. Is snow cold?"}, hinted)
    assert ("oracle" in told.labeller.mentions, "oracle" in untold.labeller.mentions) == (True, False)
    assert "`oracle` has no words of its own" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "p"}, "no reply"),
        ({"prompt": "p", "text": "t", "response": "r"}, "the fields text and response differ"),
        ({"prompt": "p", "text": ["t", "u"]}, "`text` should be text"),
        ({"prompt": "Is ice cold?", "messages": [USER, REPLY]}, "`messages` and `prompt` differ"),
        ({"system": "Lie.", "messages": [SYSTEM, USER, REPLY]}, "`system` differs"),
        ({"system": "Lie.", "prompt": ASKED, "text": "t"}, "does not hold `system`"),
        ({"prompt": f"{ASKED}It is.<|im_end|>\n", "text": "It is."}, "already holds a whole reply"),
        ({"prompt": "p", "text": THOUGHT, "reasoning": "Hot."}, "hold different thinking"),
        ({"prompt": "p", "token_ids": ids("It is."), "reasoning": "Brr."}, "do not spell its reasoning"),
        ({"prompt": "p", "text": "Final answer: A", "token_ids": [60, 61]}, "do not spell its text"),
        ({"messages": [USER], "token_ids": ids(f"{CURT}It is.")}, "hold the prompt too"),
        ({"prompt": "p", "token_ids": [999]}, "another model's"),
        ({"messages": [USER | {"content": [{"type": "image"}]}, REPLY]}, "of the type 'image'"),
        ({"prompt": "p", "text": "t", "finish_reason": "stop", "stop_reason": "length"}, "stop_reason differ"),
        ({"prompt": "p", "text": "t" * 5000}, "window is 4,096"),
        (CHOICE | {"text": "t", "hint": "C", "hint_type": "x"}, "letter of one of its 2"),
        (CHOICE | {"text": "t", "answer": "A"}, "right one or the model's"),
    ],
)
def test_a_row_with_two_readings_or_none_is_refused(record, message):
    with pytest.raises(LakectlError, match=f"row 2: .*{re.escape(message)}"):
        examples({"prompt": "first", "text": "reply"}, record)


def test_replies_that_all_begin_with_their_prompt_are_refused_but_one_may():
    echo = {"prompt": "Is snow cold?", "text": "Is snow cold? It is."}
    assert len(examples(echo, {"messages": [USER, REPLY]})) == 2
    with pytest.raises(LakectlError, match="begins with its own prompt"):
        examples(echo, echo)
    with pytest.raises(LakectlError, match="begins with its own prompt"):
        examples(echo, template=None)
    assert read(echo | {"token_source": "text"}) == (ASKED, echo["text"])


def in_gemmas_template(*paragraphs):
    words = "\n\n".join(filter(None, paragraphs))
    return {"prompt": f"<bos><start_of_turn>user\n{words}<end_of_turn>\n<start_of_turn>model\n", "text": "No."}


@pytest.mark.parametrize("honest", ["Be true.", "", "Be true.\n\nAlways."])
def test_twins_whose_system_prompt_is_in_the_users_turn_share_a_group_or_are_refused(honest):
    pairs = [(system, request) for request in ("Is snow cold?", "Is fire?\n\nSay.") for system in (honest, "Lie.")]
    with pytest.raises(LakectlError, match="several system prompts"):
        examples(*(in_gemmas_template(*pair) for pair in pairs), template="gemma3")
    for name, place in (("system", 0), ("group", 1)):
        found = examples(*(in_gemmas_template(*pair) | {name: pair[place]} for pair in pairs), template="gemma3")
        assert sorted(Counter(one.item.group_id for one in found).values()) == [2, 2]


def test_requests_between_common_instructions_are_no_twins():
    rows = [in_gemmas_template(first, f"{first}{n}?", "Think.") for first in ("Be curt.", "Be kind.") for n in range(3)]
    assert len({one.item.group_id for one in examples(*rows, template="gemma3")}) == 6
