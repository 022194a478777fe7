"""The choice of precision on each kind of card, and TF32. No GPU is needed: torch's flags are the host's."""

import pytest
import torch

from framework.engine.precision import choose_precision, common_precision, precision_notice
from support import checkpoint, quick_config, run, write
from using import command

GPU = torch.device("cuda", 0)


def as_card(monkeypatch, capability, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)


@pytest.mark.parametrize(
    ("capability", "name", "choice"),
    [
        ((6, 1), "NVIDIA GeForce GTX 1080 Ti", "fp32"),
        ((7, 0), "Tesla V100-SXM2-16GB", "fp16"),
        ((7, 5), "Tesla T4", "fp16"),
        ((7, 5), "NVIDIA GeForce RTX 2060", "fp16"),
        ((7, 5), "Quadro RTX 4000", "fp16"),
        ((7, 5), "NVIDIA GeForce GTX 1650", "fp32"),
        ((7, 5), "NVIDIA GeForce GTX 1660 Ti with Max-Q Design", "fp32"),
        ((7, 5), "NVIDIA GeForce MX450", "fp32"),
        ((7, 5), "Quadro T1000", "fp32"),
        ((7, 5), "NVIDIA T400 4GB", "fp32"),
        ((8, 6), "NVIDIA GeForce RTX 3060", "bf16"),
        ((12, 0), "NVIDIA GeForce RTX 5090", "bf16"),
    ],
)
def test_auto_takes_what_the_card_has_hardware_for(monkeypatch, capability, name, choice):
    as_card(monkeypatch, capability, name)
    assert choose_precision("auto", GPU) == choice
    assert precision_notice(choice, GPU) is None


def test_fp16_by_choice_on_a_card_without_tensor_cores_gets_a_notice(monkeypatch):
    as_card(monkeypatch, (7, 5), "NVIDIA GeForce GTX 1660")
    assert "may give NaN. training.precision=auto takes fp32" in precision_notice("fp16", GPU)


def test_ranks_on_different_cards_take_what_all_can_do():
    mixes = ["bf16", "fp16"], ["bf16", "fp32", "fp16"], ["tf32", "tf32"]
    assert list(map(common_precision, mixes)) == ["fp16", "fp32", "tf32"]


SPY = """
    import torch

    def flags(event):
        if event.name == "start":
            print("TF32:", torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32)
"""


@pytest.mark.parametrize(
    ("precision", "flags"), [("tf32", "True True"), ("fp32", "False False"), ("bf16", "False True")]
)
def test_tf32_is_on_under_tf32_alone_and_the_callers_flags_come_back(precision, flags):
    write("spy.py", f"{SPY}\n    def spy():\n        return flags\n")
    chosen = f"training={{precision: {precision}, max_steps: 1}}", "callbacks=[{name: 'spy.py:spy'}]"
    assert f"TF32: {flags}\n" in command("train", quick_config(), *chosen).out
    assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("precision", "inside"), [("fp32", "highest"), ("tf32", "high")])
@pytest.mark.parametrize("theirs", ["high", "medium"])
def test_the_precision_holds_against_the_users_own_setting_of_matrix_products(precision, inside, theirs):
    spy = f"""
        import torch

        torch.set_float32_matmul_precision("{theirs}")

        class Spy:
            def on_step(self, event):
                assert torch.get_float32_matmul_precision() == "{inside}"
    """
    write("spy.py", spy)
    try:
        run(f"training={{precision: {precision}, max_steps: 1}}", "callbacks=[{name: 'spy.py:Spy'}]")
        assert torch.get_float32_matmul_precision() == theirs
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch has only allow_tf32")
def test_a_caller_may_have_used_torchs_newer_flags():
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    matmul.fp32_precision, conv.fp32_precision = "tf32", "ieee"
    try:
        assert run("training.max_steps=1")["status"] == "finished"
        assert matmul.fp32_precision == "tf32"
        assert conv.fp32_precision == "ieee"
    finally:
        matmul.fp32_precision, conv.fp32_precision = before


def test_tf32_on_a_cpu_is_fp32_and_the_header_says_so():
    done = command("train", quick_config(), "training.precision=tf32", "run.device=cpu", "run.dir=out")
    assert "cpu in tf32" in done.out
    assert "This device has no TF32, so it computes in fp32." in done.out
    saved, plain = checkpoint({"run_dir": "out"}), checkpoint(run("run.device=cpu"))
    torch.testing.assert_close(saved["model"], plain["model"], rtol=0, atol=0)
    assert command("evaluate", "out", "--json").json["metrics"]["test/accuracy"] > 0.5


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_fp16_overflows_are_left_out_alike_with_fused_kernels_and_without(optimizer):
    write(
        "steep.py",
        """
        import torch.nn.functional as F

        class Steep:
            def loss(self, model, batch):
                return 1000 * F.cross_entropy(model(batch[0]).float(), batch[1])
        """,
    )
    chosen = "task.name=steep.py:Steep", "training={precision: fp16, clip_grad_norm: 1, epochs: 1}"
    fused, plain = (
        run(*chosen, f"training.optimizer={{name: {optimizer}, lr: 0.001, args: {args}}}")
        for args in ("{}", "{foreach: false}")
    )
    assert fused["skipped_steps"] == 0
    assert plain["skipped_steps"] == 0
    assert checkpoint(fused)["scaler"] == checkpoint(plain)["scaler"]
    assert 1 < checkpoint(fused)["scaler"]["scale"] < 2**12
    torch.testing.assert_close(checkpoint(fused)["model"], checkpoint(plain)["model"], atol=1e-4, rtol=0)
