"""A sweep that was stored in format 1 opens, and goes on."""

import json
import shutil

import pytest

from support import ROOT, contents, read_json, write
from using import command

SWEEP = "sweep", "digits.yaml", "training.optimizer.lr=0.01,0.1", "--dir", "sweep"


@pytest.fixture(autouse=True)
def stored():
    shutil.copytree(ROOT / "tests/stored/sweep-1", ".", dirs_exist_ok=True)


def test_it_keeps_its_trials_and_their_ranking():
    before, done = contents("sweep/trials"), command(*SWEEP)
    assert done.status == 0, done.err
    assert "trial 2, with val/accuracy 0.16667" in done.out
    assert contents("sweep/trials") == before


@pytest.mark.full
def test_it_trains_only_the_trial_that_is_left():
    record, first = read_json("sweep/sweep.json"), contents("sweep/trials/001")
    write("sweep/sweep.json", json.dumps(record | {"trials": record["trials"][:1]}))
    shutil.rmtree("sweep/trials/002")
    done = command(*SWEEP)
    assert done.status == 0, done.err
    assert contents("sweep/trials/001") == first
    assert read_json("sweep/trials/002/summary.json")["status"] == "finished"
