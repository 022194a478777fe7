"""${env:NAME}, and secrets, which reach the user's code and nothing else."""

import re
import zipfile
from pathlib import Path

import pytest

from framework import load_config
from framework.config.secrets import as_variables, is_secret, without_secrets
from framework.host.processes import new_mailbox
from support import PROJECT, quick_config, read_json, write
from using import command, refusal

KEY, OTHER = "sk-planted/0123456789", "sk-another-9876543210"
KEYED = (PROJECT / "keyed.py").as_posix()
JOB = f"data.source={KEYED}:source", "training.batch_size=8"


@pytest.fixture(autouse=True)
def _expected():
    write("expected", KEY[::-1])


def files_that_hold(*texts):
    def contents(file):
        yield file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from map(archive.read, archive.namelist())

    files = (file for file in Path().rglob("*") if file.is_file())
    return [file for file in files if any(one.encode() in part for part in contents(file) for one in texts)]


@pytest.mark.parametrize(
    "key",
    [
        "api_key",
        "apiKey",
        "X-Api-Key",
        "token",
        "hf_token",
        "accessToken",
        "db_pass",
        "AWS_SECRET_ACCESS_KEY",
    ],
)
def test_these_are_secrets_unless_they_are_switches(key):
    assert is_secret(key, "abc")
    assert not is_secret(key, True)
    assert not is_secret(key, None)


@pytest.mark.parametrize(
    "key",
    [
        "max_tokens",
        "pad_token",
        "eos_token",
        "tokenizer",
        "key",
        "label_key",
        "token_file",
        "low_pass",
        "author",
    ],
)
def test_these_are_not(key):
    assert not is_secret(key, "abc")


def test_a_variable_is_a_value_like_any_other(monkeypatch):
    for name, value in {"RATE": "1e-3", "TOP": "007", "EPOCHS": "1"}.items():
        monkeypatch.setenv(name, value)
    text = (
        "training: {optimizer: {lr: '${env:RATE}'}}\ndata:\n  root: ${env:TOP}/data\nrun:\n  dir: ${env:TOP}"
    )
    config = load_config(write("a.yaml", text))
    assert config.training.optimizer.lr == 0.001
    assert config.data.root == "007/data"
    assert config.run.dir == "007"
    again = "train", quick_config(), "run.dir=out", "training.epochs=${env:EPOCHS}", "seed=${env:EPOCHS}"
    assert command(*again).status == 0
    assert read_json("out/run.json")["settings"]["seed"] == 1
    monkeypatch.setenv("EPOCHS", "2")
    assert "seed: 1 before, 2 now" in refusal(*again)


def test_one_that_is_not_set_is_named_with_its_line():
    said = refusal("check", write("a.yaml", "seed: 1\ndata:\n  root: ${env:NOWHERE}"))
    assert "a.yaml:3: data.root is taken from the environment variable NOWHERE, which is not set" in said


def test_a_secret_is_in_no_file_or_message_and_a_new_one_is_no_change(monkeypatch):
    notify = f"callbacks=[{{name: '{KEYED}:Notify', args: {{headers: {{X-Api-Key: {OTHER}}}}}}}]"
    url, tokens = "data.args.url=postgres://me:hunter2222@db/x", "data.args.pad_token=nothing"
    again = "train", quick_config(), *JOB, notify, url, tokens, "run.dir=out"
    monkeypatch.setenv("FAIL_AT", "8")
    failed = command(*again, f"data.args.api_key={KEY}")
    assert "ConnectionError: '***' was refused" in failed.err
    monkeypatch.delenv("FAIL_AT")
    write("expected", OTHER[::-1])
    done = [
        failed,
        command(*again, f"data.args.api_key={OTHER}"),
        command("export", "out", "--format", "pt2"),
    ]
    assert [one.status for one in done] == [1, 0, 0]
    assert files_that_hold(KEY, OTHER, "hunter2222") == []
    assert not any(secret in one.out + one.err for one in done for secret in (KEY, OTHER))
    assert read_json("out/run.json")["settings"]["data"]["args"] == {
        "api_key": "${env:CROSSTRAIN_DATA_ARGS_API_KEY}",
        "url": "postgres://me:${env:CROSSTRAIN_DATA_ARGS_URL_PASSWORD}@db/x",
        "pad_token": "nothing",
    }


def test_a_later_command_asks_for_it_only_if_it_needs_it(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    done = command("train", quick_config(), *JOB, "data.args.api_key=${env:MY_KEY}", "run.dir=out")
    assert done.status == 0
    assert command("evaluate", "out").status == 0
    monkeypatch.delenv("MY_KEY")
    assert command("export", "out", "--format", "safetensors").status == 0
    assert "data.args.api_key is taken from the environment variable MY_KEY" in refusal("evaluate", "out")
    assert command("evaluate", "out", f"data.args.api_key={KEY}").status == 0
    failed = command("evaluate", "out", f"data.args.api_key={KEY}", "data.args.fails=true")
    assert "https://host/data?key=*** answered 403" in failed.err


def test_a_fault_in_the_argument_does_not_quote_it():
    assert KEY not in refusal(
        "check", quick_config(), f"data.api_key={KEY}", f"model.args={{token: {KEY}}}", "seed=x"
    )


def test_a_runs_config_can_name_no_other_variable(monkeypatch):
    monkeypatch.setenv("PRIVATE", "private-value")
    command("train", quick_config(), "run.dir=out")
    config = Path("out/config.yaml")
    config.write_text(
        config.read_text()
        .replace("source: digits", "source: folder")
        .replace("root: data", "root: ${env:PRIVATE}")
    )
    assert "${env:PRIVATE}" in refusal("evaluate", "out")


def test_the_file_that_carries_a_job_to_its_ranks_does_not_show_it():
    with new_mailbox() as mailbox:
        mailbox.post("job", KEY)
        assert mailbox.read("job") == KEY
        assert KEY.encode() not in (mailbox.path / "job").read_bytes()


@pytest.mark.full
def test_it_reaches_the_ranks_of_a_sweeps_trials():
    chosen = *JOB, f"data.args.api_key={KEY}", "run.processes=2", "training.optimizer.lr=0.1,0.2"
    assert command("sweep", quick_config(), *chosen, "--dir", "swept").status == 0
    assert Path("swept/best.yaml").exists()
    assert files_that_hold(KEY) == []


@pytest.mark.parametrize(
    "args",
    [
        {"url": "https://h/d.csv?a=1&token=planted4711"},
        {"url": "https://h/d.csv?X-Amz-Signature=planted4711"},
        {"git": "https://planted4711@h/r.git"},
        {"url": "postgres://me:4711/planted4711@db/x", "other": "https://first.last:/planted4711@h"},
        {"dsn": "host=db password=planted4711"},
        {"headers": ["Authorization: Bearer planted4711"]},
        {"api_keys": ["planted4711"], "gemini_key": "planted4711", "notion_token": "planted4711"},
        {"password": "[planted4711]", "db_password": 47.11},
    ],
)
def test_the_usual_forms_are_not_stored_and_are_no_change(args):
    stored = as_variables(args, {})
    assert not re.search("47.?11", str(stored))
    assert as_variables(stored, {}) == stored
    assert without_secrets(stored) == without_secrets(args)


def test_ordinary_values_under_doubtful_names_are_kept():
    args = {
        "pool_token": "mean",
        "split_token": "|",
        "shared_key": "layer",
        "url": "http://h/?max_tokens=9&a=b",
        "ports": [
            "http://localhost:80/a@b",
            "http://10.0.0.1:80/a@b",
            "http://[::1]:80/a@b",
            "http://h:80/a",
        ],
        "drive": "file://C:/a@b",
    }
    assert as_variables(args, {}) == args
