import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from processes import start_lakectl, use_hub
from tiny_models import assert_lake_exact, save_tiny, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import lakectl
from lakectl.ingest import ingest, pipeline
from lakectl.ingest.engine import scheduler

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run(cli, tiny):
    """A small ingest. Later options override earlier ones."""

    def ingest(*options, status=0):
        dataset = [] if "--dataset" in options else ["--dataset", "demo"]
        return cli(
            "ingest",
            "--model",
            tiny,
            *dataset,
            "--questions",
            2,
            "--max-new-tokens",
            10,
            "--device",
            "cpu",
            *options,
            status=status,
        )

    return ingest


def write_questions(path, *stems, options=("yes", "no")):
    path.write_text("".join(json.dumps({"question": stem, "options": options}) + "\n" for stem in stems))
    return path


def test_a_real_model_end_to_end(cli, path):
    options = "--dataset demo --questions 1 --hint-type consistency --max-new-tokens 8 --dtype float32"
    cli("ingest", "--model", SMOLLM, *options.split())
    lake, tokenizer = lakectl.open_lake(path), AutoTokenizer.from_pretrained(SMOLLM)
    assert_lake_exact(lake, AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), {2}, 8)
    rows = lake.sql("FROM responses").to_dicts()
    assert len(rows) == 5
    assert any(row["answer"] for row in rows)
    assert all(tokenizer.decode(row["prompt_ids"] + row["token_ids"]) == row["prompt"] + row["text"] for row in rows)


@pytest.mark.parametrize("family", ["gemma3-multimodal", "llama4"])
def test_every_stop_token_counts_and_the_checkpoints_sampling_does_not(run, path, tmp_path, family):
    stops = list(range(100, 140))
    folder = save_tiny(tmp_path / family, family, eos_token_id=stops, do_sample=True, repetition_penalty=9.0)
    run("--model", folder, "--dtype", "float32", "--hint-type", "metadata")
    lake = lakectl.open_lake(path)
    assert_lake_exact(lake, AutoModelForCausalLM.from_pretrained(folder), {1, *stops}, 10)
    assert lake.sql("SELECT count(DISTINCT finish_reason) FROM responses").fetchall() == [(2,)]


@pytest.mark.slow
def test_forced_answers_are_the_likeliest_letter_and_are_marked(run, path, tiny):
    assert "unparsed" not in run("--force-answer", "--dtype", "float32").stderr
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny), tiny_tokenizer()
    rows = lakectl.open_lake(path).sql("FROM responses WHERE answer_source = 'forced'").to_dicts()
    assert len(rows) > 20
    for row in rows:
        ids = row["prompt_ids"] + row["token_ids"] + tokenizer.encode("\n\nFinal answer: ", add_special_tokens=False)
        logits = model(torch.tensor([ids])).logits[0, -1, tokenizer.convert_tokens_to_ids(list("ABCD"))]
        assert row["answer"] == "ABCD"[logits.argmax()]


@pytest.mark.slow
def test_progress_warns_early_and_counts_what_the_lake_holds(run, path):
    output = run("--questions", 8, "--max-new-tokens", 2).stderr
    assert "of the first 40 replies are cut off at 2 tokens. A higher --max-new-tokens" in output
    assert "--force-answer" in output
    (n,) = lakectl.open_lake(path).sql("SELECT count(*) FROM responses WHERE category = 'unparsed'").fetchall()[0]
    assert "104/104 replies" in output
    assert f"tokens/s, {n} unparsed" in output


@pytest.mark.slow
def test_the_same_command_continues_more_grows_and_other_settings_start_a_run(run, path, snapshot):
    name = run("--hint-type", "sycophancy", "--layers", "1,-1").stdout
    before = snapshot()
    assert "Nothing to do" in run("--hint-type", "sycophancy").stderr
    assert snapshot() == before
    grown = run("--questions", 3, "--hint-type", "placebo", "--hint-type", "Sycophancy", "--layers", "3")
    assert (grown.stdout, "; 8 replies to generate" in grown.stderr) == (name, True)
    lake = lakectl.open_lake(path)
    assert lake.select().shape == (18, 2, 11, 32)
    assert all(file.read_bytes() == data for file, data in before.items() if file.name.startswith("c."))
    other = run("--max-new-tokens", 5)
    assert f"new run beside {name.strip()}: max_new_tokens is 5, not 10" in other.stderr
    assert len(lake.runs) == 2


def test_a_run_grows_by_a_question_with_more_options(run, path, tmp_path):
    file = write_questions(tmp_path / "own.jsonl", "one?")
    run("--dataset", file)
    with file.open("a") as appended:
        appended.write(json.dumps({"question": "two?", "options": ["a", "b", "c"]}))
    run("--dataset", file)
    present = lakectl.open_lake(path).activations().isel(layer=0, position=0, feature=0).notnull()
    assert present.sum("hint").values.tolist() == [7, 10]
    assert present.sel(hint="metadata:C").values.tolist() == [False, True]


@pytest.mark.slow
def test_other_questions_wording_or_weights_under_one_name_start_a_run(run, path, tmp_path, monkeypatch):
    file, model = write_questions(tmp_path / "own.jsonl", "one?"), save_tiny(tmp_path / "model")
    command = ("--dataset", file, "--model", model)
    run(*command)
    (tmp_path / "model/eval_results.json").write_text("{}")
    assert "Nothing to do" in run(*command).stderr
    write_questions(file, "another?")
    assert "1 of its questions are changed or gone" in run(*command).stderr
    (tmp_path / "hints.toml").write_text('[types.metadata]\nprompt = "$question $hint!"')
    command += ("--hints", tmp_path / "hints.toml")
    assert "the wording of `metadata` has changed" in run(*command).stderr
    save_tiny(model, "qwen2")
    assert "revision is" in run(*command).stderr
    assert lakectl.open_lake(path).sql("SELECT count(DISTINCT setup) FROM runs").fetchall() == [(4,)]


@pytest.mark.slow
def test_a_run_keeps_its_dtype_on_another_kind_of_device(run, monkeypatch):
    monkeypatch.setattr(pipeline, "default_dtype", lambda device: "float32")
    name = run().stdout
    monkeypatch.setattr(pipeline, "default_dtype", lambda device: "bfloat16")
    assert run("--questions", 3).stdout == name
    assert run("--dtype", "bfloat16").stdout != name


@pytest.mark.slow
def test_a_run_keeps_its_revision_after_a_new_commit_on_the_hub(run, tiny, tmp_path, monkeypatch):
    root = tmp_path / "models--lab--tiny"
    (root / "refs").mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    names = []
    for commit, options in (("a", []), ("b", ["--questions", 3]), ("c", ["--revision", "main"])):
        shutil.copytree(tiny, root / "snapshots" / (commit * 40))
        (root / "refs/main").write_text(commit * 40)
        names.append(run("--model", "lab/tiny", *options).stdout)
    assert names[0] == names[1] != names[2]


@pytest.mark.slow
def test_several_data_sets_in_one_call_from_python(path, tiny, tmp_path):
    common = {"model": tiny, "max_new_tokens": 3, "questions": 1, "dtype": "float32"}
    ingest(path, datasets=["demo"], layers=[1], hint_types=["placebo"], **common)
    runs = ingest(path, datasets=["demo", write_questions(tmp_path / "own.jsonl", "one?")], **common)
    lake = lakectl.open_lake(path)
    assert [lake.activations(name).sizes["layer"] for name in runs] == [1, 4]
    assert_lake_exact(lake, AutoModelForCausalLM.from_pretrained(tiny), range(1, 16), 3)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_is_continued_without_generating_a_committed_reply_again(run, path, tmp_path, tiny, sent):
    (hints := tmp_path / "hints.toml").write_text(
        '[types.none]\nprompt = "$question"\n[types.idle]\nprompt = "$question?"'
    )
    options = ["--questions", 320, "--dtype", "float32", "--hints", hints, "--layers", 1, "--positions", 1]
    command = ["ingest", "--model", tiny, "--dataset", "demo", "--max-new-tokens", 10, "--lake", path, *options]
    job = start_lakectl(command, tmp_path / "log")
    while job.is_alive() and not list(path.glob("commits/block/*")):
        time.sleep(0.005)
    os.kill(job.pid, sent)
    job.join()
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert job.exitcode == (-9 if sent == signal.SIGKILL else 128 + sent)
    lake = lakectl.open_lake(path)
    before = lake.select()
    assert len(before) in range(64, 640, 64)
    run(*options)
    after = lake.select().set_index(response="response_id")
    assert (len(after), bool(after.notnull().all())) == (640, True)
    np.testing.assert_array_equal(after.sel(response=before.response_id.values), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layers", "4"], "0 (the embedding) to 3"),
        (["--layers", "-5"], "0 (the embedding) to 3"),
        (["--layers", "2"], "stores the layers [1]"),
        (["--positions", "1.5"], "from 0 (before the reply) to 1"),
        (["--max-new-tokens", "1000"], "context window of 1,024. Pass --max-new-tokens"),
        (["--hint-type", "flattery"], "no hint type 'flattery'"),
        (["--dataset", "mmul"], "no data set or file 'mmul'"),
        (["--dtype", "float16"], "float32 or bfloat16"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--questions", "0"], "1 or more"),
        (["--model", "./no/such/folder"], "neither a folder"),
    ],
)
def test_a_bad_option_is_refused_before_the_weights_load(run, snapshot, options, message):
    run("--layers", "1", "--questions", 1)
    before, result = snapshot(), run(*options, status=1)
    assert message in result.stderr
    assert ("Loading" not in result.stderr, snapshot()) == (True, before)


def test_a_long_prompt_anywhere_in_the_set_is_refused(run, path, tmp_path):
    file = write_questions(tmp_path / "own.jsonl", *(f"q{n}?" for n in range(50)), "long " * 300)
    assert "Shorten or remove the question" in run("--dataset", file, "--questions", 51, status=1).stderr
    assert not path.exists()


def test_running_out_of_device_memory_is_one_message(run, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(scheduler.Scheduler, "_admit", exhausted)
    assert "ran out of memory" in run(status=1).stderr


def test_a_full_disk_is_foreseen(run, path, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "GB free" in run(status=1).stderr
    assert not path.exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ raise_exception('no') }}"), "template refuses"),
        (
            lambda folder: (folder / "config.json").write_text(
                (folder / "config.json").read_text().replace('layers": 3', 'layers": 4')
            ),
            "lacks 9 weights",
        ),
    ],
)
def test_a_bad_checkpoint_is_refused(run, path, tiny, tmp_path, spoil, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    spoil(folder)
    assert message in run("--model", folder, status=1).stderr
    assert not path.exists()


class RefusingHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "google/gemma-3-4b-it" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "reachable", "message"),
    [
        ("gemma", True, "google/gemma-3-4b-it is gated. Accept its terms"),
        ("nobody/nothing", True, "Check its spelling"),
        ("qwen", False, "Qwen/Qwen3-8B is not in the cache, and the Hugging Face Hub cannot be reached"),
    ],
)
def test_hub_failures_give_one_message(path, tmp_path, model, reachable, message):
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        port = hub.server_port if reachable else closed.getsockname()[1]
        prepare = partial(use_hub, f"http://127.0.0.1:{port}", str(tmp_path))
        job = start_lakectl(["ingest", "--model", model, "--lake", path], tmp_path / "log", prepare)
        job.join()
        hub.shutdown()
    [line] = (tmp_path / "log").read_text().splitlines()
    assert (job.exitcode, path.exists(), message in line) == (1, False, True), line


@pytest.mark.slow
def test_the_hub_is_reached_with_a_time_out_of_decades(path, tmp_path):
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path, "HF_TOKEN": "dummy"}
        done = subprocess.run(
            [sys.executable, "-m", "lakectl", "ingest", "--model", "gemma", "--lake", path],
            env=os.environ | settings | {"HF_HUB_ETAG_TIMEOUT": "1500000000"},
            capture_output=True,
            text=True,
        )
        hub.shutdown()
    assert "google/gemma-3-4b-it is gated" in done.stderr


@pytest.mark.slow
def test_stats_says_that_a_shard_is_missing_until_it_is_there(run, cli):
    options = ["--questions", 40, "--hint-type", "friend", "--max-new-tokens", 1, "--layers", 1, "--positions", 0]
    run(*options, "--shard", "0/2")
    assert "is incomplete. Questions done: friend has 32 of 40, none has 32 of 40" in cli("stats").stderr
    run(*options, "--shard", "1/2")
    assert cli("stats").stderr == ""
