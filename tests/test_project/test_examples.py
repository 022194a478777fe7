"""The projects in examples/ do what their READMEs say."""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import torch

from framework import PadCollate, evaluate, load_config, make_loader, predict, train
from framework.config.imports import import_callable
from jobs_support import of
from support import (
    ROOT,
    assert_same_run,
    checkpoint,
    halt,
    lasting,
    logged,
    python,
    quick_config,
    read_json,
    run,
    two_ranks,
    write,
)
from using import command

QUIET = "run.device=cpu", "run.threads=1", "training.platform_settings.linux.num_workers=0"
SHORT = "data.args.size=1024", "training.epochs=3", "run.checkpoint_every_steps=5"
HALTING = f"callbacks=[{{name: 'gan/ring.py:FadingNoise'}}, {{name: '{lasting('Halt')}'}}]"


@pytest.fixture(autouse=True)
def _examples(monkeypatch):
    # On a machine with a GPU, transformers would download them for the scripts in the docs.
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    shutil.copytree(ROOT / "examples", ".", ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


def code_blocks(page, language):
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"))
    return [code for named, code in blocks if named == language]


def gan(*overrides):
    return train(load_config("gan/config.yaml", *QUIET, *overrides))


def test_the_gru_learns_word_order_and_ignores_padding():
    summary = train(load_config("padding/config.yaml", *QUIET, "training.epochs=2"))
    assert summary["metrics"]["test/accuracy"] > 0.97
    model, encode = (import_callable("", f"padding/reviews.py:{name}") for name in ("Reader", "encode"))
    model = model()
    model.load_state_dict(checkpoint(summary)["model"])
    texts = "the soup was not good but the view was fine", "the soup was good but the view was not fine"
    samples = [{"tokens": encode(text)} for text in (*texts, "the room was grim")]
    together, alone = (model(*PadCollate()(some).values()) for some in (samples, samples[2:]))
    assert together.argmax(1).tolist() == [1, 0, 0]
    assert torch.allclose(together[2:], alone, atol=1e-5)


def test_the_gan_finds_the_clusters():
    metrics = gan()["metrics"]
    assert metrics["val/ring/clusters"] >= 6
    assert metrics["val/ring/distance"] < 0.25


def test_the_gan_resumes_exactly_with_its_callbacks_state():
    halt()
    whole = gan(*SHORT, HALTING, "run.dir=whole")
    halt("step 12 crash")
    with pytest.raises(Exception, match="crash"):
        gan(*SHORT, HALTING, "run.dir=out")
    assert checkpoint({"run_dir": "out"})["callbacks"][0] == {"levels": [0.5, 0.35]}
    assert_same_run(gan(*SHORT, HALTING, "run.dir=out"), whole)
    assert read_json("out/noise.json") == read_json("whole/noise.json")
    assert len(read_json("out/noise.json")) == 4


@pytest.mark.full
def test_the_gan_and_the_built_in_tasks_on_two_ranks():
    """In one launch, which costs more than all of these runs."""
    ring = "gan/config.yaml", *QUIET, *SHORT, "training.schedule.name=constant"
    tasks = [
        (*of("classification", "signs"), "model.backbone_lr_factor=0.1"),
        (*of("multilabel", "tags"), "model.freeze_backbone=true"),
        of("regression", "prices_and_rates"),
    ]
    runs = [(*ring, "run.dir=whole"), (*ring, "run.dir=out", "training.epochs=1"), (*ring, "run.dir=out")]
    runs += [(str(quick_config()), *one, f"run.dir=two{number}") for number, one in enumerate(tasks)]
    script = f"import framework\nfor one in {runs!r}: framework.train(framework.load_config(*one))"
    assert "Resuming after step 7" in two_ranks(write("script.py", script))

    whole, resumed = (read_json(Path(name, "summary.json")) for name in ("whole", "out"))
    assert whole["platform"]["processes"] == 2
    assert whole["metrics"]["val/count"] == 128
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert resumed["metrics"] == whole["metrics"]
    assert read_json("out/noise.json") == read_json("whole/noise.json")

    for number, settings in enumerate(tasks):
        one, two = run(*settings, f"run.dir=one{number}"), read_json(f"two{number}/summary.json")
        assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-4)
        ours, theirs = (read_json(f"{name}{number}/scores.json")["test"] for name in ("one", "two"))
        assert theirs.get("confusion") == ours.get("confusion")
        for name, figures in ours["classes"].items():
            assert theirs["classes"][name] == pytest.approx(figures, rel=1e-4)


def test_the_tests_install_what_each_example_needs():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    needed = {line for name, lines in extras.items() if name.startswith("example-") for line in lines}
    assert needed <= set(extras["test"])


# --- The examples that fine-tune a pretrained model ---
PRETRAINED = {"text": "distilbert/distilbert-base-uncased", "lora": "distilbert/distilgpt2"}
TEXTS = ["The soup was good.", "Hello, this is Ann. Could you bring us two large pizzas?"]
# Six steps or more, with a validation on the way.
FEW = {
    "text": ("data.args.size=44",),
    "lora": ("data.args.size=80", "training.max_steps=6", "training.validate_every_steps=3"),
}
KILLED = """
    import sys, psutil, framework

    class Kill:
        changes_result = False

        def on_step(self, event):
            if event.step == int(sys.argv[1]):
                psutil.Process().kill()

    framework.train(framework.load_config(*sys.argv[2:]), callbacks=[Kill()])
"""


def needs(module):
    """One that is installed, but does not fit the others' versions, must fail the test."""
    return pytest.importorskip(module, exc_type=ModuleNotFoundError)


def tiny_model(example, folder, dropout=0.1):
    """The example's architecture with a few random weights, and a tokenizer that is fitted to its source."""
    transformers, tokenizers, _ = map(needs, ["transformers", "tokenizers", "peft"])
    write(f"{folder}/tokenizer_config.json", '{"model_max_length": 128}')
    tokenizer = (
        tokenizers.BertWordPieceTokenizer() if example == "text" else tokenizers.ByteLevelBPETokenizer()
    )
    special = {} if example == "text" else {"special_tokens": ["<|endoftext|>"]}
    source = [path.read_text("utf-8") for path in (ROOT / "examples" / example).glob("*.py")]
    tokenizer.train_from_iterator(source, vocab_size=900, min_frequency=1, show_progress=False, **special)
    tokenizer.save_model(folder)
    size = {"vocab_size": tokenizer.get_vocab_size(), "hidden_size": 32, "max_position_embeddings": 128}
    size |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    if example == "text":
        dropouts = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], dropout)
        config = transformers.DistilBertConfig(**size, **dropouts, hidden_dim=32)
    else:
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        # With the usual small weights, it would only repeat a prompt's last token.
        tokens = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
        config = transformers.GPT2Config(**size, **dropouts, **tokens)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)


def on_tiny_model(example, dropout=0.1):
    """The example's config, and the overrides for a few steps of a tiny model."""
    tiny_model(example, f"tiny-{example}", dropout)
    sections = "model.args", "task.args", "data.collate_args" if example == "text" else "data.args"
    tiny = [f"{section}.pretrained=tiny-{example}" for section in sections]
    return f"{example}/config.yaml", *QUIET, *FEW[example], *tiny, "training.precision=fp32"


def follow_readme(example, settings, capsys):
    """Run its commands, with `settings` in place of the config, and its script. Return what that prints."""
    for line in code_blocks(f"examples/{example}/README.md", "")[0].splitlines()[1:]:
        _, name, *arguments = shlex.split(line)
        done = command(name, *([*settings, *arguments[1:]] if name == "train" else arguments))
        assert done.status == 0, done.err
    capsys.readouterr()
    script = write("script.py", code_blocks(f"examples/{example}/README.md", "python")[0])
    return runpy.run_path(str(script)), capsys.readouterr().out


def assert_scores_and_answers_repeat(folder):
    tested = read_json(f"{folder}/summary.json")["metrics"]
    assert evaluate(folder)["metrics"]["test/loss"] == pytest.approx(tested["test/loss"])
    together, (alone,) = predict(folder, TEXTS), predict(folder, TEXTS[:1])
    assert len(together) == 2
    assert together[0] == pytest.approx(alone, abs=1e-5)


def shown_by(task, settings, model):
    """What `visualize` gives for a batch: without outputs, and with them."""
    batch = next(iter(make_loader(load_config(*settings), "val")))
    plain, scored = task.visualize(batch, None), task.visualize(batch, task.loss(model, batch)["outputs"])
    assert len(plain) == len(batch["labels"])
    assert len(scored) == len(batch["labels"])
    return plain[0], scored[0]


def test_the_text_example_leads_to_a_model_that_transformers_loads(capsys):
    settings = on_tiny_model("text")
    script, printed = follow_readme("text", settings, capsys)
    assert re.search("'label': '(positive|negative)'", printed)
    assert_scores_and_answers_repeat("runs/text")
    exported = script["pipeline"]("text-classification", "runs/text/export/model", device="cpu")
    (ours,), (theirs,) = predict("runs/text", TEXTS[0]), exported(TEXTS[0])
    assert theirs["label"] == ours["label"]
    assert theirs["score"] == pytest.approx(ours["confidence"], abs=1e-6)

    task = import_callable("", "text/sentiment.py:Sentiment")("tiny-text")
    plain, scored = shown_by(task, settings, exported.model)
    assert re.fullmatch(r".* was .*\nis (positive|negative)", plain)
    assert scored.startswith(f"{plain}, said ")


def test_the_lora_example_leads_to_an_adapter_that_peft_loads(capsys):
    settings = on_tiny_model("lora")
    script, printed = follow_readme("lora", settings, capsys)
    (ours,) = predict("runs/lora", "Zoe would like three small salads, please.")
    assert ours["ticket"]
    assert printed.partition("Ticket:")[2].strip() == ours["ticket"]
    assert_scores_and_answers_repeat("runs/lora")
    summary = read_json("runs/lora/summary.json")
    assert len(logged(summary, "val/loss")) == 2
    stored, exported = checkpoint(summary)["model"], script["model"].state_dict()
    trained = [name for name in stored if "lora_B" in name]
    assert [bool(stored[name].any()) for name in trained] == [True]
    assert torch.equal(exported[trained[0]], stored[trained[0]])
    assert not torch.is_tensor(stored["base_model.model.transformer.wte.weight"])

    task = import_callable("", "lora/tickets.py:Tickets")("tiny-lora")
    plain, scored = shown_by(task, settings, script["model"])
    assert re.fullmatch(r"Order: .*\nTicket: \d x \w+ \(\w+\), \w+", plain)
    assert scored.startswith(f"{plain}\nGuessed:")


def tutorial_script(number):
    """The set-up, then one of the two ways to train. A folder of the model's name hides the Hub's."""
    needs("datasets")
    tiny_model("text", PRETRAINED["text"])
    blocks = code_blocks("docs/tutorial.md", "python")
    return write("script.py", blocks[0] + blocks[number])


def test_the_tutorials_script_trains_as_printed():
    runpy.run_path(str(tutorial_script(1)))
    (folder,) = Path("runs").glob("*/summary.json")
    summary = read_json(folder)
    assert summary["steps"] == 12
    assert summary["metrics"]["val/count"] == 16
    assert len(logged(summary, "val/accuracy")) == 3


def test_the_tutorials_script_is_no_longer_than_the_trainers():
    _, *scripts = code_blocks("docs/tutorial.md", "python")
    ours, theirs = (len([line for line in script.splitlines() if line]) for script in scripts)
    assert ours <= theirs
    assert f"{ours} lines against {theirs}" in (ROOT / "docs/tutorial.md").read_text("utf-8")


@pytest.mark.full
def test_the_tutorials_script_for_the_trainer_does_the_same_job():
    runpy.run_path(str(tutorial_script(2)))
    history = read_json("trainer_output/checkpoint-12/trainer_state.json")["log_history"]
    assert sum("eval_accuracy" in line for line in history) == 3


@pytest.mark.full
def test_the_loss_curve_is_the_trainers():
    tiny_model("text", "tiny")
    done = python("-m", "benchmarks.hf_trainer", "--model=tiny", "--steps=12", "--rounds=1", "--out=out.json")
    assert done.returncode == 0, done.stderr
    (ours,), (theirs,) = read_json("out.json")["turns"].values()
    assert len(ours["losses"]) == 12
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("example", PRETRAINED)
def test_the_real_model_takes_a_few_steps(example, capsys):
    hub, _ = map(needs, ["huggingface_hub", "peft"])
    try:
        hub.hf_hub_download(PRETRAINED[example], "config.json")
    except Exception as error:
        pytest.skip(f"the Hugging Face Hub can't be reached: {type(error).__name__}")
    few = "training.max_steps=3", "data.limit=32", "training.precision=fp32"
    follow_readme(example, (f"{example}/config.yaml", *QUIET, *few), capsys)
    summary = read_json(f"runs/{example}/summary.json")
    assert summary["steps"] == 3
    assert summary["skipped_steps"] == 0
    if example == "lora":
        assert Path("runs/lora/checkpoints/last.pt").stat().st_size < 4e6
    # pytest keeps the folders of its last runs, and these take gigabytes.
    shutil.rmtree("runs", ignore_errors=True)


@pytest.mark.full
@pytest.mark.parametrize("example", [*PRETRAINED, "gan"])
def test_killed_twice_it_ends_with_the_unbroken_runs_weights(example):
    settings = ("gan/config.yaml", *QUIET, *SHORT) if example == "gan" else on_tiny_model(example)
    settings = *settings, "run.checkpoint_every_steps=1"
    whole = train(load_config(*settings, "run.dir=whole"))
    for step in 3, whole["steps"] - 1:
        done = python(write("killed.py", KILLED), step, *settings, "run.dir=out")
        assert done.returncode != 0
        assert "Traceback" not in done.stderr, done.stderr
    assert_same_run(train(load_config(*settings, "run.dir=out")), whole)
    assert [start["step"] for start in read_json("out/run.json")["starts"]] == [0, 2, whole["steps"] - 2]


@pytest.mark.full
def test_without_dropout_two_ranks_give_the_same_scores():
    runs = {example: on_tiny_model(example, dropout=0.0) for example in PRETRAINED}
    script = f"""
        import framework
        for name, settings in {runs!r}.items():
            framework.train(framework.load_config(*settings, f"run.dir=two-{{name}}"))
    """
    two_ranks(write("script.py", script))
    for example, settings in runs.items():
        one, two = train(load_config(*settings)), read_json(f"two-{example}/summary.json")
        assert two["platform"]["processes"] == 2
        assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-4)
