"""A job that runs on a CPU runs on a GPU unchanged, or gets a message that names the cause."""

import numpy as np
import pytest
import torch

from framework import PlatformAgnosticDataLoader
from framework.engine.devices import explain_gpu_errors
from framework.host.system import os_name
from gpus import CUDA, cpu_code, needs_gpu
from support import (
    HALT,
    assert_same_run,
    checkpoint,
    config_of,
    crosstrain,
    halted,
    python,
    quick_config,
    run,
    write,
)
from using import command, refusal, scores_in

pytestmark = needs_gpu
ROWS = f"data.source={cpu_code('rows')}", f"model.name={cpu_code('linear')}", "training.batch_size=8"
CPU = "run.device=cpu"


@pytest.mark.parametrize(
    "change",
    [
        "data.args={wrong: 20}",
        "data.args={wrong: 20, label: -1}",
        "data.args={wrong: 20, split: val}",
        "data.args={wrong: 20} training.accumulation_steps=2 training.precision=fp16",
        "data.args={wrong: 20} training.optimizer.name=rmsprop",
    ],
)
def test_a_label_out_of_range_gets_the_message_of_a_cpu(change):
    changes = change.replace(" training", "|training").split("|")
    there, here = (refusal("train", quick_config(), *ROWS, *changes, *on) for on in (CUDA, [CPU]))
    assert "gives 2 classes, but labels run from" in there
    assert there.splitlines()[0] == here.splitlines()[0]


def test_a_label_of_minus_100_is_still_left_out():
    there, here = (run(*ROWS, "data.args={wrong: 20, label: -100}", *on) for on in (CUDA, [CPU]))
    assert there["skipped_steps"] == 0
    assert there["metrics"] == pytest.approx(here["metrics"], abs=1e-5)


@pytest.mark.parametrize("kept", ["false", pytest.param("true", marks=pytest.mark.full)])
def test_an_assert_in_the_users_own_loss_is_explained_and_the_process_does_not_abort(kept):
    own = f"task.name={cpu_code('CrossEntropy')}", f"training.platform_settings.{os_name()}.on_device={kept}"
    done = crosstrain("train", quick_config(), *ROWS, *CUDA, *own, "data.args.wrong=20")
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert "a label or an index that is out of range" in done.stderr
    assert "run.device=cpu" in done.stderr


def test_an_assert_behind_a_librarys_error_is_found_and_an_earlier_run_causes_no_abort():
    script = """
        import sys
        from framework import load_config
        from framework import train

        train(load_config(*sys.argv[1:-1]))
        try:
            train(load_config(*sys.argv[1:]))
        except RuntimeError as error:
            print(error)
    """
    done = python(
        write("twice.py", script), quick_config(), *ROWS, *CUDA, f"task.name={cpu_code('LateAssert')}"
    )
    assert done.returncode == 0, done.stderr
    assert "an index that is out of range" in done.stdout, done.stderr


def test_another_cuda_error_is_not_taken_for_an_assert():
    advice = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    error = RuntimeError(f"CUDA error: an illegal memory access was encountered\n{advice}")
    with pytest.raises(RuntimeError) as raised, explain_gpu_errors(config_of(), ""):
        raise error
    assert raised.value is error


def test_draws_on_the_gpu_are_seeded_also_where_the_dataset_is_the_first_to_use_it():
    script = """
        import torch
        from framework import PlatformAgnosticDataLoader

        class Noise(list):
            def __getitem__(self, index):
                return torch.rand(2, device="cuda").cpu()

        cold, warm = (next(iter(PlatformAgnosticDataLoader(Noise([0]), num_workers=0, seed=0))) for _ in "ab")
        assert torch.equal(cold, warm)
    """
    done = python(write("noise.py", script))
    assert done.returncode == 0, done.stderr


def test_a_dataset_that_makes_its_samples_on_the_gpu_trains_and_resumes_exactly():
    chosen = *ROWS, *CUDA, f"data.source={cpu_code('made_on_gpu')}"
    unbroken = run(HALT, *chosen)
    halted("step 3 SIGTERM", *chosen)
    with pytest.warns(UserWarning, match="the data code uses CUDA"):
        resumed = run(HALT, *chosen, "run.dir=out", f"training.platform_settings.{os_name()}.num_workers=2")
    assert_same_run(resumed, unbroken)


class HalfOnGpu:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (torch.rand(2, device="cuda") if index > 4 else torch.rand(2)).cpu()


@pytest.mark.parametrize("method", sorted({"spawn", torch.multiprocessing.get_start_method()}))
def test_no_sample_is_skipped_or_changed_because_a_worker_met_cuda(method):
    torch.cuda.init()
    options = {"batch_size": 2, "seed": 0, "on_error": "skip"}
    alone = torch.cat(list(PlatformAgnosticDataLoader(HalfOnGpu(), num_workers=0, **options)))
    loader = PlatformAgnosticDataLoader(HalfOnGpu(), num_workers=1, multiprocessing_context=method, **options)
    with pytest.warns(UserWarning, match="the data code uses CUDA"):
        assert torch.equal(torch.cat(list(loader)), alone)


@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop"])
def test_an_integer_buffer_that_is_named_like_a_statistic_trains(optimizer):
    summary = run(*ROWS, *CUDA, f"model.name={cpu_code('Counting')}", f"training.optimizer.name={optimizer}")
    assert checkpoint(summary)["model"]["running_count"] == 64


def test_an_operator_with_no_deterministic_kernel_is_named_with_the_setting():
    chosen = *ROWS, f"model.name={cpu_code('Pooling')}", "run.deterministic=true"
    assert run(*chosen, CPU)["status"] == "finished"
    said = refusal("train", quick_config(), *chosen, *CUDA)
    assert "run.deterministic is true, but torch has no deterministic kernel for adaptive_avg_pool2d" in said


@pytest.mark.parametrize(
    ("how", "precision", "line", "hint"),
    [
        ("bce", "auto", "nn.BCELoss()(", "use nn.BCEWithLogitsLoss, or set training.precision=fp32"),
        ("new tensor", "fp32", "torch.ones(2)", "device=inputs.device"),
        ("numpy", "fp32", "labels.numpy()", "Call .cpu() on it"),
        ("half numpy", "bf16", ".cpu().numpy()", "The run is in bf16"),
        ("lengths", "fp32", "pack_padded_sequence", "Call .cpu() on it"),
        ("constructor", "fp32", "torch.FloatTensor", "Call .cpu() on it"),
        ("mask", "fp16", "-1e9", "set training.precision=fp32"),
        ("integers", "fp32", "labels[None] @", "no GPU kernel for this operator and type"),
    ],
)
def test_code_that_only_a_cpu_can_run_gets_its_line_and_the_way_out(how, precision, line, hint):
    chosen = *ROWS, f"task={{name: '{cpu_code('Careless')}', args: {{how: {how}}}}}"
    assert run(*chosen, CPU)["status"] == "finished"
    done = command("train", quick_config(), *chosen, *CUDA, f"training.precision={precision}")
    assert done.status in (1, 2)
    assert line in done.err, done.err
    assert hint in done.err, done.err
    assert "Traceback" not in done.err, done.err


@pytest.mark.parametrize("task", ["Weighted", "frozen"])
def test_a_tasks_modules_and_tensors_go_to_the_gpu_also_after_a_resume_and_to_evaluate(task):
    chosen = *ROWS, f"task.name={cpu_code(task)}"
    halted("step 3 SIGTERM", *chosen, *CUDA)
    resumed = run(HALT, *chosen, *CUDA, "run.dir=out")
    assert resumed["metrics"] == pytest.approx(run(*chosen, CPU)["metrics"], abs=1e-5)
    scores = command("evaluate", "out", "--split", "val", "--json").json["metrics"]
    assert scores == pytest.approx(scores_in(resumed, "val"))


@pytest.fixture
def small_card():
    """32 MB, to which torch's allocator keeps."""
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**25
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.usefixtures("small_card")
def test_a_model_that_is_larger_than_the_card_gets_a_message_from_every_command():
    chosen = quick_config(), *ROWS, f"model.name={cpu_code('large')}", "training.max_steps=1"
    assert command("train", *chosen, CPU, "run.dir=out").status == 0
    np.save("inputs.npy", np.zeros((3, 4), np.float32))
    for arguments, hint in [
        (["train", *chosen], "before the first step"),
        (["profile", *chosen], "before the first step"),
        (["replay", "out", "--step", "1"], "before the first step"),
        (["evaluate", "out"], "run.device=cpu"),
        (["predict", "out", "inputs.npy"], "run.device=cpu"),
    ]:
        done = command(*arguments, *CUDA)
        assert done.status == 1, done.err
        assert "Traceback" not in done.err, done.err
        assert "The GPU ran out of memory" in done.err, done.err
        assert hint in done.err, done.err


def test_an_optimiser_whose_state_does_not_fit_gets_no_advice_to_accumulate(request):
    # cuBLAS takes its workspace first.
    run(*ROWS, *CUDA, "training.max_steps=1")
    request.getfixturevalue("small_card")
    chosen = *ROWS, *CUDA, f"model={{name: '{cpu_code('large')}', args: {{width: 1700}}}}"
    with pytest.raises(RuntimeError, match="out of memory in the optimiser"):
        run(*chosen, "training.optimizer.name=adamw")
