"""Each side shuffles CIFAR-10's training images, pads by 4, crops, flips and gives normalised float32."""

from torch.utils.data import Subset

from benchmarks import stock
from benchmarks.harness import OURS, Setup, counts_to_try
from benchmarks.loading import config_of, images_a_second, our_side, quickest, stock_side
from benchmarks.results import Result, Row
from framework.host.resources import usable_cpus

BATCH = 256
STOCK, UNKEPT = "stock DataLoader", f"{OURS}, on_device=false"


def race(setup: Setup) -> Result:
    result, cpus, dataset = Result(), usable_cpus(), stock.cifar(setup.data)

    def first(count: int) -> Subset[object]:
        return Subset(dataset, range(min(count, len(dataset))))

    counts = {f"{n} workers": n for n in ([0, 1] if setup.quick else [0, *counts_to_try(cpus)])}
    trial = first(setup.size(12 * cpus, 1) * BATCH)
    candidates = {name: stock_side(trial, BATCH, count) for name, count in counts.items()}
    workers = counts[quickest("The stock loader", candidates, setup, result.notes)]

    data: dict[str, object] = {"root": str(setup.data), "augment": stock.CIFAR_AUGMENT}
    if setup.quick:
        dataset = first(4 * BATCH)
        data["limit"] = len(dataset)
    usual, unkept = (config_of(setup, data, BATCH) for _ in range(2))
    unkept.training.platform_settings.here.on_device = False
    sides = {OURS: our_side(usual), UNKEPT: our_side(unkept), STOCK: stock_side(dataset, BATCH, workers)}
    rates = images_a_second(sides, len(dataset), setup, result.notes)
    result.rows.append(Row("CIFAR batches", STOCK, "images/s", rates[OURS], rates[STOCK], ("at least", 50)))
    result.rows.append(
        Row("CIFAR batches, `on_device: false`", STOCK, "images/s", rates[UNKEPT], rates[STOCK])
    )
    result.notes.append(
        f"By default, {OURS} gathers from a padded and a mirrored copy in memory, which take 9.6 kB an "
        "image and are made before the clock starts. With `on_device: false`, it pads and flips each batch."
    )
    return result
