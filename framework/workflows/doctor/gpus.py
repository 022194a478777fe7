"""The build of torch against the NVIDIA driver and its cards."""

import os
from collections.abc import Iterator

from framework.host import nvidia
from framework.host.probes import Answer, Facts
from framework.workflows.doctor.findings import Finding, fine, note, problem

NAME = "gpu"


def ask_driver() -> Iterator[Facts]:
    yield {"driver": nvidia.read_driver()}


def judge(cards: Answer, build: Answer) -> Finding:
    facts, driver = build.facts, cards.facts.get("driver")
    if "version" in facts and "started" not in facts:
        cure = "Restart the machine. To train on the CPU meanwhile, set CUDA_VISIBLE_DEVICES to -1."
        return problem(NAME, f"torch fails as it looks for a GPU: {build.failure}.", cure)
    if driver and driver.cards and not facts.get("hip"):
        return _against_torch(driver, build)
    if facts.get("started"):
        return _first_sum(build) or fine(NAME, "torch can use a GPU.")
    if facts.get("mps"):
        return fine(NAME, "torch can use Apple's GPU (mps).")
    if "No module named 'pynvml'" in (cards.failure or ""):
        cure = f"Run: {nvidia.installer()[0]} nvidia-ml-py"
        return note(NAME, "torch finds no GPU, and without nvidia-ml-py the driver can't be asked why.", cure)
    why = nvidia.broken_driver(cards.failure) if cards.failure else nvidia.without_card()
    return (problem if why.has_card else note)(NAME, f"{why.cause} Runs use the CPU.", why.cure)


def _against_torch(driver: nvidia.Driver, build: Answer) -> Finding:
    facts = build.facts
    names = [f"{card.name} (compute capability {nvidia.dotted(card.capability)})" for card in driver.cards]
    counted = [f"{names.count(name)} x {name}".removeprefix("1 x ") for name in dict.fromkeys(names)]
    found = f"{', '.join(counted)}, on a driver for CUDA {nvidia.dotted(driver.cuda)}."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if nvidia.is_hidden(driver):
        why = nvidia.hidden_cards()
        return note(NAME, f"{found} {why.cause}", why.cure)
    if "version" not in facts:
        return note(NAME, f"{found} It can't be compared with torch.", "Mend torch, and ask again.")
    torch = nvidia.Torch(facts["version"], facts["vision_installed"], facts["cuda"], facts["kernels"])
    best, *others = sorted(driver.cards, reverse=True)
    if fault := nvidia.diagnosis(driver, torch, facts["started"], best):
        return problem(NAME, *fault)
    # Which cards that variable leaves can't be told, as CUDA and the driver number them differently.
    for card in others if visible is None else ():
        if fault := nvidia.diagnosis(driver, torch, facts["started"], card):
            cure = "A run takes every card: name the others in CUDA_VISIBLE_DEVICES (in Compose, in GPUS)."
            return problem(NAME, fault[0], cure)
    return _first_sum(build) or fine(NAME, found)


def _first_sum(build: Answer) -> Finding | None:
    if not (build.failure and "vision" in build.facts):
        return None
    cure = "End any program that fills or holds the card (`nvidia-smi` lists them), or restart the machine."
    return problem(NAME, f"A sum on the GPU fails: {build.failure}.", cure)
