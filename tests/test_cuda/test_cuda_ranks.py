"""Runs on several GPUs."""

import json

import pytest
import torch

from gpus import CUDA, cpu_code, needs_gpu, needs_two_gpus
from support import HALT, NOISY, halted, overflowing, quick_config, read_json, run, two_ranks, write

pytestmark = needs_gpu
SPARSE = f"data.source={cpu_code('rows')}", f"model.name={cpu_code('Sparse')}", "training.batch_size=8"
SPARSE += (f"training.optimizer={{name: '{cpu_code('SparseSgd')}'}}",)


@needs_two_gpus
def test_every_gpu_is_used_and_the_result_is_that_of_one():
    many = run("run.device=auto")
    assert many["platform"]["processes"] == torch.cuda.device_count()
    assert many["metrics"]["test/loss"] == pytest.approx(run(*CUDA)["metrics"]["test/loss"], abs=1e-4)


@needs_two_gpus
def test_fsdp_on_gpus_ends_as_one_does():
    chosen = "model.args.hidden=[400, 400]", "training.averaging={}", "training.clip_grad_norm=1"
    halted("step 5 SIGTERM", *chosen, *CUDA)
    many = run(HALT, *chosen, "run.device=cuda", "run.strategy=fsdp", "run.dir=out")
    assert many["metrics"] == pytest.approx(run(*chosen, *CUDA)["metrics"], abs=1e-4)


@needs_two_gpus
@pytest.mark.parametrize(("precision", "strategy"), [("bf16", "ddp"), ("fp16", "fsdp")])
def test_mixed_precision_on_two_gpus_ends_near_one(precision, strategy):
    chosen = f"training.precision={precision}"
    many = run(chosen, "run.device=cuda", f"run.strategy={strategy}")
    assert many["metrics"]["test/loss"] == pytest.approx(run(chosen, *CUDA)["metrics"]["test/loss"], abs=0.01)


RANKS = """
    import json, os, sys
    import torch
    import torch.distributed as dist
    from framework import load_config
    from framework import train
    from framework.engine import distributed

    def reducing_only(allowed):
        '''As a backend that fails on the other CUDA tensors. DDP's reducer comes through here too.'''
        kinds = {"CUDA", "SparseCUDA"}
        library = torch.library.Library("c10d", "IMPL")
        for key in kinds - allowed:
            library.impl("allreduce_", lambda *_: os._exit(5), key, allow_override=True)
        return library

    if __name__ == "__main__":
        # Both on one card, and over gloo. NCCL wants a card for each rank.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", USE_LIBUV="0")
        dist.init_process_group("gloo")
        config, jobs = sys.argv[1], json.loads(sys.argv[2])
        for name, overrides in jobs.items():
            system = name.partition("-")[0]
            distributed.REDUCES_ON_GPU &= system != "windows"
            library = reducing_only(set() if system == "windows" else {"CUDA"})
            try:
                train(load_config(config, *overrides, f"run.dir={name}"))
            except ValueError as refusal:
                print(refusal)
            library._destroy()
"""


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it replaces one of torch's kernels")
def test_two_ranks_end_as_one_does_also_where_the_backend_cannot_reduce_on_the_gpu():
    """NCCL can't reduce sparse tensors, and gloo on Windows no CUDA tensor at all."""
    bad = *overflowing(7, 30), *CUDA
    jobs = {
        "linux-sparse": (*SPARSE, *CUDA),
        "linux-bad": bad,
        "windows-bad": (*bad, "training.accumulation_steps=2"),
        "windows-sparse": (*SPARSE, *CUDA),
        "windows-fp16": (*NOISY, *CUDA, "training.precision=fp16"),
    }
    everything = {**jobs, "windows-fsdp": (*CUDA, "run.strategy=fsdp")}
    said = two_ranks(write("ranks.py", RANKS), quick_config(), json.dumps(everything))
    assert "run.strategy can't be fsdp: Windows can't reduce tensors on a GPU. Use ddp" in said
    for name, overrides in jobs.items():
        two, one = read_json(f"{name}/summary.json"), run(*overrides)
        assert two["platform"]["processes"] == 2
        assert two["skipped_steps"] == one["skipped_steps"]
        assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-3 if "fp16" in name else 1e-4), name
