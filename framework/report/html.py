"""The HTML report of one run, or the comparison of several: one file, with no scripts and no links.

It is built from the runs' folders alone, and imports no torch.
"""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from framework.host.errors import InputError
from framework.host.files import host_path, local_path, why_path_refused, why_unwritable, write_atomically
from framework.host.resources import format_bytes
from framework.report.charts import Line, line_chart, rate_chart, swatch
from framework.report.markup import Html, join, tag
from framework.report.run_files import (
    CLASS_NOUNS,
    RECORD,
    REPORT,
    REPORT_START,
    SWEEP_RECORD,
    StoredRun,
    all_settings,
    confused_pairs,
    default_settings,
    differing_keys,
    is_number,
    is_run,
    is_users_report,
    read_runs,
    section,
    weakest_classes,
)
from framework.report.wording import best_place, scope_of_metrics

log = logging.getLogger("crosstrain")

_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
_STATUS_CLASSES = {"finished": "good", "failed": "bad"}
_PICTURE_URI = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+")
# Shown for a value that is missing.
_ABSENT = "\N{EN DASH}"
_MAX_METRICS, _MAX_CHARTS, _MAX_CLASSES = 14, 12, 16

# By its key in summary.json: the name and the colour of each phase of a run.
_PHASES = {
    "startup": ("start-up", "c4"),
    "data_wait": ("waiting for data", "c1"),
    "compute": ("computing", "c0"),
    "evaluation": ("evaluation", "c2"),
    "checkpoints": ("checkpoints", "c5"),
    "other": ("other", "c7"),
}


def report_command(names: Sequence[str], named_output: str | None = None) -> Path:
    """The `report` command: check what the user typed, write the report, and return its path."""
    runs = [_run_folder(name) for name in _without_sweeps(names)]
    if named_output is None:
        output = runs[0] / REPORT if len(runs) == 1 else local_path(REPORT)
    else:
        output = local_path(named_output)
    if problem := _why_refused(output, is_named=named_output is not None):
        raise InputError(f"{output}: {problem}. Name another file with --output.")
    write_report(runs, output)
    return output


def write_report(runs: Sequence[Path], output: Path, *, hide_test: bool = False) -> None:
    """Write the report on these run folders. `hide_test` leaves out everything about the test split."""
    # A file's name need not be valid Unicode.
    content = page(read_runs(runs, hide_test)).encode(errors="backslashreplace")
    with write_atomically(output) as file:
        file.write(content)


def page(runs: Sequence[StoredRun]) -> str:
    """The whole page, as text."""
    if len(runs) == 1:
        (run,) = runs
        title = run.name
        parts = [
            _page_section("", _overview, run),
            _page_section("Curves", _curves, runs),
            _page_section("Where the time went", _time_of_one, run),
            _page_section("A batch, as the model saw it", _sample_batch, run),
            _page_section("Predictions", _predictions, run),
            _page_section("Scores in detail", _class_scores, run),
            _page_section("The worst mistakes", _worst_mistakes, run),
            _page_section("How it was made", _settings_of_one, run),
        ]
    else:
        title = f"{len(runs)} runs compared"
        parts = [
            _page_section("", _results_table, runs),
            _page_section("Settings that differ", _settings_of_several, runs),
            _page_section("Curves", _curves, runs),
            _page_section("Where the time went", _time_of_several, runs),
            _page_section("Code, machine and packages", _machines_of_several, runs),
        ]
    style = Html(host_path(__file__).with_name("style.css").read_text("utf-8"))
    head = join(Html(_HEAD), tag("title", "", title), tag("style", "", style))
    body = tag("main", "", tag("p", "maker", "Crosstrain report"), tag("h1", "", title), parts)
    return f"{REPORT_START}{head}</head>\n<body>{body}</body></html>\n"


def _page_section(title: str, make: Callable[[Any], Html | None], subject: Any) -> Html | None:
    """One section of the page. Damaged data costs that section, not the report."""
    try:
        content = make(subject)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        content = _warning(f"This part is left out, as its data is damaged ({type(error).__name__}).")
    return content and tag("section", "", tag("h2", "", title) if title else None, content, Html("\n"))


# Checking the command's arguments


def _without_sweeps(names: Sequence[str]) -> list[str]:
    """Drop the sweeps that `runs/*` matches. Each has its own report, which hides the test scores."""
    sweeps = [name for name in names if os.path.isfile(local_path(name) / SWEEP_RECORD)]  # noqa: PTH113
    if len(sweeps) == len(names):
        return list(names)
    for name in sweeps:
        log.warning("%s is a sweep, and is left out. Its own report is %s.", name, local_path(name) / REPORT)
    return [name for name in names if name not in sweeps]


def _run_folder(name: str) -> Path:
    folder = local_path(name)
    if is_run(folder):
        return folder
    if not os.path.isdir(folder):  # noqa: PTH112 - never raises
        raise InputError(f"{folder}: is not a folder. Name a run's folder, such as runs/NAME.")
    records = [*folder.glob(f"*/{RECORD}"), *folder.glob(f"*/*/{RECORD}")]
    inner = min((file.parent for file in records), default=None)
    hint = f"Name the runs inside it, such as {inner}." if inner else "Name a folder that `train` has made."
    raise InputError(f"{folder}: is not a run, as it has no {RECORD}. {hint}")


def _why_refused(output: Path, is_named: bool) -> str | None:
    if os.path.exists(output) and not os.path.isfile(output):  # noqa: PTH110, PTH113 - never raise
        return "is a folder or a device, not a file"
    if not is_named and is_users_report(output):
        return "is not a report of Crosstrain's, so it was left alone"
    if output.suffix.lower() not in (".html", ".htm") and any(map(is_run, output.resolve().parents)):
        return "would be among a run's own files, and does not end in .html"
    if reason := why_path_refused(output) or why_unwritable(output.parent):
        return f"can't be written ({reason})"
    return None


# The overview


def _overview(run: StoredRun) -> Html:
    model, data = section(run.settings, "model").get("name"), section(run.settings, "data").get("source")
    facts = [f"{model} on {data}"] if model else []
    facts.append(f"{_format_number(run.steps)} steps")
    if is_number(seconds := run.summary.get("seconds")):
        facts.append(_format_seconds(seconds))
    if run.starts:
        facts.append(f"started {run.starts[0]['time'][:16].replace('T', ' ')} UTC")
    remarks = []
    if not run.summary:
        remarks.append("It is still running, or it was killed. These are the latest values that it logged.")
    if reason := run.summary.get("stopped_early"):
        remarks.append(f"It stopped early: {reason}.")
    if run.summary.get("final_checkpoint") == "best":
        remarks.append(f"It went back to its best weights, from {best_place(run.summary)}.")
    if skipped := run.summary.get("skipped_steps"):
        remarks.append(f"It skipped {skipped} step(s) with NaN or Inf.")
    if "test" in run.splits and (skipped := section(run.summary, "skipped_samples").get("count")):
        remarks.append(f"It skipped {skipped} sample(s) that could not be read.")
    figures = _tiles((name, _figure(run, name)) for name in _metric_names([run]))
    facts_line = tag("p", "facts", _status(run), " \N{MIDDLE DOT} ".join(facts))
    return join(facts_line, _problems(run, ""), figures, _note(" ".join(remarks)) if remarks else None)


def _figure(run: StoredRun, name: str) -> Html:
    ends = section(run.summary, "intervals").get(name)
    below = tag("small", "", "95%: " + " to ".join(map(_format_number, ends))) if ends else None
    return join(_format_number(run.metrics[name]), below)


def _results_table(runs: Sequence[StoredRun]) -> Html:
    names, rows = _metric_names(runs), []
    for number, run in enumerate(runs):
        metrics, duration = run.metrics, _format_seconds(run.summary.get("seconds"))
        figures = [_format_number(metrics.get(name)) for name in names]
        label = join(swatch(number), run.name)
        rows.append([label, *figures, _format_number(run.steps), duration, _status(run)])
    results = _table(["run", *names, "steps", "time", "status"], rows, "numbers")
    return join(results, [_problems(run, f"{run.name}: ") for run in runs])


def _metric_names(runs: Sequence[StoredRun]) -> list[str]:
    """The metrics to show. The monitored one comes first in each split, and per-class metrics last."""
    monitored = {str(section(run.summary, "monitor").get("name")).partition("/")[2] for run in runs}
    # Runs are compared to choose one, and that is done on val.
    order = ["val", "train", "test"] if len(runs) > 1 else ["test", "val", "train"]

    def sort_key(name: str) -> tuple[bool, int, bool]:
        split, _, metric = name.partition("/")
        is_other = metric not in monitored
        return is_other and "/" in metric, order.index(split) if split in order else 3, is_other

    return sorted(dict.fromkeys(name for run in runs for name in run.metrics), key=sort_key)[:_MAX_METRICS]


def _status(run: StoredRun) -> Html:
    return tag("span", f"status {_STATUS_CLASSES.get(run.status, '')}", run.status)


def _problems(run: StoredRun, prefix: str) -> list[Html]:
    errors = [tag("pre", "error", prefix, run.error[:2000])] if run.error else []
    return errors + [_warning(prefix + text) for text in run.notes]


# Curves


def _curves(runs: Sequence[StoredRun]) -> Html:
    """A chart for each metric. One run's splits share a chart; several runs share one for each split."""
    charts: dict[str, list[Line]] = defaultdict(list)
    for number, run in enumerate(runs):
        for key, curve in run.curves.items():
            split, _, metric = key.partition("/")
            if split == "test":
                continue
            if len(runs) > 1:
                charts[key].append(Line(run.name, number, curve))
            else:
                charts[metric].append(Line(split, int(split == "val"), curve))
    if not charts:
        return _note("Nothing has been logged yet.")

    monitored = {str(section(run.summary, "monitor").get("name")) for run in runs}

    def sort_key(title: str) -> tuple[bool, bool, bool]:
        is_of_one_class = title.count("/") > (len(runs) > 1) and monitored.isdisjoint([title, f"val/{title}"])
        return is_of_one_class, title.split("/")[-1] == "lr", title.startswith("train/")

    titles = sorted(charts, key=sort_key)
    best = section(runs[0].summary, "monitor") if len(runs) == 1 else {}
    step = best.get("step")
    shown = [_chart_card(title, charts[title], len(runs) == 1, step) for title in titles[:_MAX_CHARTS]]
    rest = len(titles) - len(shown)
    mark = step and _note(f"The dashed line marks the best {best['name']}: {best_place(runs[0].summary)}.")
    return join(
        _legend([swatch(number), run.name] for number, run in enumerate(runs)) if len(runs) > 1 else None,
        tag("div", "charts", shown),
        mark or None,
        _note(f"{rest:,} more metric(s) are in metrics.jsonl and TensorBoard.") if rest else None,
    )


def _chart_card(title: str, lines: list[Line], has_legend: bool, best_step: int | None) -> Html:
    title = "learning rate" if title in ("lr", "train/lr") else title
    not_finite = sum(value is None for line in lines for _, value in line.curve)
    # A learning rate is meant to end near zero, which is no reason for a log scale.
    chart = line_chart(title, lines, allows_log=title != "learning rate", best_step=best_step)
    legend = _legend([swatch(line.style), line.name] for line in lines) if has_legend else None
    remark = _note(f"{not_finite:,} value(s) not finite.") if not_finite else None
    return _card(title, chart, remark, legend=legend)


# Where the time went


def _time_of_one(run: StoredRun) -> Html:
    if not (measured := section(run.summary, "measured")):
        return _note("This run has no measurements. A run stores them as it ends.")
    seconds, steps = _phase_seconds(run), section(measured, "step_seconds")
    usual = f"{_format_seconds(steps.get('p10'))} to {_format_seconds(steps.get('p90'))}"
    figures = {
        "samples a second": _format_number(measured.get("samples_per_second")),
        "data wait in training": _format_percent(run.summary.get("data_wait_share")),
        "median step": _format_seconds(steps.get("median")),
        "80% of steps": usual,
        "slowest step": _format_seconds(steps.get("max")),
        "CPU use": _format_percent(measured.get("cpu_share")),
        "disk wait": _format_percent(measured.get("disk_wait_share")),
        "memory": _format_size(measured.get("memory_bytes")),
        "shared memory": _format_size(measured.get("shared_memory_bytes")),
        "GPU use": _format_percent(measured.get("gpu_use")),
        "GPU memory": _format_size(measured.get("gpu_memory_bytes")),
    }
    known = _tiles((name, value) for name, value in figures.items() if _ABSENT not in value)
    amounts = {key: f" {_format_seconds(one)}" for key, one in seconds.items()}
    card = tag("div", "card timing", _time_bar(seconds, sum(seconds.values())), _time_legend(amounts), known)
    scope = _note("These figures are of the run's latest start.") if len(run.starts) > 1 else None
    is_debug = section(run.settings, "run").get("debug")
    quiet = "Under run.debug, speed is not judged." if is_debug else "The measurements call for no change."
    return join(card, _advice(run, "") or _note(quiet), scope)


def _time_of_several(runs: Sequence[StoredRun]) -> Html:
    if not (longest := max(sum(_phase_seconds(run).values()) for run in runs)):
        return _note("These runs have no measurements. A run stores them as it ends.")
    rows = []
    for run in runs:
        speed = _format_number(section(run.summary, "measured").get("samples_per_second"))
        waited = _format_percent(run.summary.get("data_wait_share"))
        rows.append([run.name, _time_bar(_phase_seconds(run), longest), speed, waited])
    bars = _table(["run", "", "samples/s", "data wait"], rows, "numbers bars")
    legend = _time_legend({key: "" for run in runs for key in _phase_seconds(run)})
    return join(legend, bars, [_advice(run, f"{run.name}: ") for run in runs])


def _phase_seconds(run: StoredRun) -> dict[str, float]:
    given = section(run.summary, "measured", "seconds")
    return {key: given[key] for key in _PHASES if is_number(given.get(key)) and given[key] > 0}


def _time_bar(seconds: dict[str, float], whole: float) -> Html:
    parts, start = [], 0.0
    for key, amount in seconds.items():
        (name, colour), width = _PHASES[key], 100 * amount / whole
        title = tag("title", "", f"{name}: {_format_seconds(amount)}")
        parts.append(tag("rect", colour, title, x=f"{start:.2f}%", width=f"{width:.2f}%", height="100%"))
        start += width
    return tag("svg", "bar", parts, role="img", aria_label="where the time went")


def _time_legend(amounts: dict[str, str]) -> Html:
    phases = [(*_PHASES[key], amounts[key]) for key in _PHASES if key in amounts]
    return _legend([tag("i", colour), name, tag("b", "", amount)] for name, colour, amount in phases)


def _advice(run: StoredRun, prefix: str) -> list[Html]:
    return [tag("p", "advice", prefix, str(sentence)) for sentence in run.summary.get("advice") or []]


# Samples, scores and mistakes


def _sample_batch(run: StoredRun) -> Html:
    if not (seen := section(run.exhibits, "batch")):
        return _note("No batch is stored. A run that has taken a step stores one as it ends.")
    columns = "name", "shape", "dtype", "range", "values"
    rows = [[str(field[name]) for name in columns] for field in seen["fields"]]
    fields = _table(["part", "shape", "type", "range", "first sample"], rows, "values")
    if shown := section(run.exhibits, "visualized").get("train"):
        return join(_visualized(shown, "train"), _collapsed("Shapes and values", fields))
    if not seen["samples"]:
        return fields
    pictures = [_picture(one, tag("span", "", str(one["label"]))) for one in seen["samples"]]
    how = "stretched from black to white" if seen["is_stretched"] else "with the normalisation undone"
    caption = _note(f"The first {len(pictures)} samples of a training batch, after augmentation, {how}.")
    return join(tag("div", "gallery", pictures), caption, _collapsed("Shapes and values", fields))


def _predictions(run: StoredRun) -> Html | None:
    scored = {split: one for split, one in section(run.exhibits, "visualized").items() if split != "train"}
    return _by_split(run, scored, _visualized)


def _visualized(samples: list[dict[str, Any]], split: str) -> Html:
    """What the task's `visualize` gave."""
    pictures = [_picture(one, tag("span", "lines", str(one["text"]))) for one in samples if one["picture"]]
    texts = [tag("p", "card lines", str(one["text"])) for one in samples if not one["picture"]]
    source = "a training batch" if split == "train" else f"the {split} set, with the final weights' outputs"
    caption = _note(f"The first {len(samples)} samples of {source}, as the task shows them.")
    return join(tag("div", "gallery wide", pictures) if pictures else None, texts, caption)


def _class_scores(run: StoredRun) -> Html | None:
    if run.has_own_task:
        return None
    if run.status != "finished":
        return _note("These, and the worst mistakes, come when the run has finished.")
    return _by_split(run, run.scores, _class_table) or _note("No figures are stored for a val or test set.")


def _worst_mistakes(run: StoredRun) -> Html | None:
    return _by_split(run, section(run.exhibits, "mistakes"), _mistakes_of_split)


def _by_split(run: StoredRun, stored: dict[str, Any], show: Callable[[Any, str], Html]) -> Html | None:
    """Show the test split, with the val split collapsed below it."""
    splits = [split for split in run.splits[::-1] if split in stored]
    if not splits:
        return None
    first, *others = (show(stored[split], split) for split in splits)
    return join(first, [_collapsed("On the val set", other) for other in others])


def _class_table(details: dict[str, Any], split: str) -> Html:
    figures, columns, noun = details["classes"], [*details["mean"], "count"], CLASS_NOUNS[details["task"]]
    names, title = list(figures), f"Each {noun} of the {split} set"
    if len(names) > _MAX_CLASSES:
        names = weakest_classes(details, _MAX_CLASSES)
        title = f"The weakest {len(names)} of {len(figures):,}, on the {split} set"
    rows = [[name, *(_format_number(figures[name][column]) for column in columns)] for name in names]
    if len(figures) > 1:
        rows.append([tag("b", "", "mean"), *map(_format_number, details["mean"].values()), ""])
    listed = _card(title, _table([noun, *columns], rows, "numbers"))
    matrix = _confusion_matrix(details, split) if "confusion" in details else None
    by_groups = f" The intervals are by {details['groups']:,} groups." if details.get("groups") else ""
    remark = (scope_of_metrics(details) + by_groups).strip()
    pair = tag("div", "pair", matrix, listed)
    return join(pair, _ranking_charts(details, split), _note(remark) if remark else None)


def _ranking_charts(details: dict[str, Any], split: str) -> Html | None:
    if not (curves := details.get("curves")):
        return None
    roc, steps = [], []
    for one in curves.values():
        roc.append([(0, 0), *zip(one["false_positive_rate"], one["recall"], strict=True)])
        # In steps, whose area is the average precision.
        spans = zip(pairwise([0, *one["recall"]]), one["precision"], strict=True)
        steps.append([(end, precision) for ends, precision in spans for end in ends])
    present = sum(one["count"] > 0 for one in details["classes"].values())
    which = f"The {len(curves)} classes with the lowest AUC. " if present > max(2, len(curves)) else ""

    def card(title: str, metric: str, axes: tuple[str, str], lines: list[Any]) -> Html:
        chart = rate_chart(title, axes, lines, has_diagonal=metric == "auc")
        names = [f"{name} ({_format_number(one[metric])})" for name, one in curves.items()]
        legend = _legend([swatch(style), name] for style, name in enumerate(names))
        caption = _note(f"{which}Each line is a class against the rest, with its {metric}.")
        return _card(f"{title} of the {split} set", chart, legend, caption)

    return tag(
        "div",
        "charts",
        card("ROC curves", "auc", ("false positive rate", "recall"), roc),
        card("Precision-recall curves", "average_precision", ("recall", "precision"), steps),
    )


def _confusion_matrix(details: dict[str, Any], split: str) -> Html | None:
    confusion, names = details["confusion"], list(details["classes"])
    legend = "A row is the true class, and a column the model's answer."
    if len(names) > _MAX_CLASSES:
        confused = (name for pair in confused_pairs(confusion) for name in pair)
        names = list(dict.fromkeys(confused))[:_MAX_CLASSES]
        legend += f" Of {len(details['classes']):,} classes, these are in the commonest mistakes."
    if not names:
        return None
    rows = []
    for true in names:
        row = confusion.get(true, {})
        cells = [_confusion_cell(row.get(name, 0), sum(row.values()), true, name) for name in names]
        rows.append(tag("tr", "", tag("th", "", tag("span", "", true), title=true), cells))
    headings = [tag("th", "", tag("span", "", name), title=name) for name in names]
    head = tag("tr", "turned" if max(map(len, names)) > 3 else "", tag("th"), headings)
    matrix = tag("div", "scrolls", tag("table", "matrix", tag("thead", "", head), tag("tbody", "", rows)))
    return _card(f"Confusion matrix of the {split} set", matrix, _note(legend))


def _confusion_cell(count: int, total: int, true: str, answer: str) -> Html:
    if not count:
        return tag("td")
    # The square root keeps a rare mistake visible.
    shade = f"--shade:{0.08 + 0.52 * (count / total) ** 0.5:.2f}"
    css_class = "right" if true == answer else "wrong"
    title = f"{true} taken for {answer}: {count:,}"
    return tag("td", css_class, _format_number(count), style=shade, title=title)


def _mistakes_of_split(found: list[dict[str, Any]], split: str) -> Html:
    if not found:
        return _note(f"The model made no mistake on the {split} set.")
    caption = _note(f"The mistakes with the highest loss on the {split} set. Look for wrong labels here.")
    if all(one["picture"] for one in found):
        return join(tag("div", "gallery wide", [_pictured_mistake(one) for one in found]), caption)
    headings = {"name": "sample", "truth": "truth", "answer": "answer", "confidence": "confidence"}
    headings |= {"loss": "loss", "input": "input, as the model got it"}
    if all(one["confidence"] is None for one in found):
        del headings["confidence"]
    shown: dict[str, Any] = {"confidence": _format_percent, "loss": _format_number}
    rows = [[shown.get(key, str)(one[key]) for key in headings] for one in found]
    return join(_table(list(headings.values()), rows, "values"), caption)


def _pictured_mistake(one: dict[str, Any]) -> Html:
    confidence = "" if one["confidence"] is None else f" ({_format_percent(one['confidence'])})"
    return _picture(
        one,
        tag("span", "", tag("small", "", "truth "), tag("b", "", str(one["truth"]))),
        tag("span", "", tag("small", "", "answer "), tag("b", "bad", str(one["answer"])), confidence),
        tag("small", "", str(one["name"]), title=f"loss {_format_number(one['loss'])}"),
    )


def _picture(sample: dict[str, Any], *caption: Html) -> Html:
    if not _PICTURE_URI.fullmatch(source := sample["picture"]):
        raise ValueError("not the data: URI of a picture")
    image = tag("img", "coarse" if source.startswith("data:image/png") else "", src=source, alt="")
    return tag("figure", "", image, tag("figcaption", "", *caption))


# Settings and machines


def _settings_of_one(run: StoredRun) -> Html:
    if not run.settings:
        return _note("No settings are stored.")
    settings = all_settings(run)
    chosen = {key: value for key, value in settings.items() if value != default_settings().get(key)}
    facts = {name: value for name, value in _facts(run).items() if value is not None}
    made = _card("Code and machine", _key_table(facts), _starts(run), _packages(run))
    every = _collapsed(f"All {len(settings)} settings", _key_table(settings))
    return tag("div", "pair", _card("Settings that are not the default", _key_table(chosen), every), made)


def _settings_of_several(runs: Sequence[StoredRun]) -> Html:
    known = [run for run in runs if run.settings]
    differences = _differences_table(known, [all_settings(run) for run in known])
    return differences or _note("The runs have the same settings.")


def _machines_of_several(runs: Sequence[StoredRun]) -> Html:
    known = [run for run in runs if run.environment]
    if not known:
        return _note("No run has recorded them.")
    imported = {str(name) for run in known for name in run.environment.get("imported", ())}
    facts = []
    for run in known:
        own = {name: one for name, one in _facts(run).items() if name not in ("weights sha256", "parameters")}
        versions = section(run.environment, "packages")
        facts.append(own | {name: one for name, one in versions.items() if name in imported})
    first = {name: one for name, one in _facts(known[0]).items() if one is not None}
    shared = {name: one for name, one in first.items() if all(each.get(name) == one for each in facts)}
    return join(_differences_table(known, facts), _collapsed("What the runs share", _key_table(shared)))


def _differences_table(runs: Sequence[StoredRun], values: list[dict[str, Any]]) -> Html | None:
    """A table of the keys whose values differ between the runs, or None if there are none."""
    differing = differing_keys(values)
    if not differing:
        return None
    grid = [["", *(run.name for run in runs)]]
    for key in differing:
        grid.append([_breakable(key), *(_format_value(each.get(key, _ABSENT)) for each in values)])
    # The longer side runs down the page.
    headings, *rows = grid if len(differing) >= len(runs) else list(map(list, zip(*grid, strict=True)))
    return _table(headings, rows)


def _facts(run: StoredRun) -> dict[str, Any]:
    environment, platform, data = run.environment, run.platform, section(run.summary, "data")
    commit = environment.get("commit")
    sizes, machine = section(data, "sizes"), section(run.exhibits, "machine")
    counts = [f"{_format_number(sizes[split])} {split}" for split in run.splits if split in sizes]
    return {
        "commit": commit and f"{commit[:12]}{', with changes' if environment.get('uncommitted') else ''}",
        **{name: platform.get(name) for name in ("crosstrain", "torch", "python", "os", "device")},
        **{name: platform.get(name) for name in ("precision", "processes", "threads", "workers")},
        "usable CPUs": machine.get("usable_cpus"),
        "host's memory": machine.get("memory_bytes") and format_bytes(machine["memory_bytes"]),
        "base image": environment.get("base_image"),
        "samples": ", ".join(counts) or None,
        "data fingerprint": str(data.get("fingerprint", ""))[:12] or None,
        "parameters": run.summary.get("parameters") and _format_number(run.summary["parameters"]),
        "weights sha256": run.summary.get("weights_sha256"),
    }


def _starts(run: StoredRun) -> Html:
    rows = []
    for start in run.starts:
        # Only the keys: an earlier value may be a secret.
        changed = ", ".join(str(change).partition(":")[0] for change in start.get("changes", ()))
        rows.append([str(start.get("time")), _format_number(start.get("step")), changed or _ABSENT])
    return _collapsed(f"{len(rows)} start{'s' * (len(rows) != 1)}", _table(["time", "step", "changed"], rows))


def _packages(run: StoredRun) -> Html:
    versions = section(run.environment, "packages")
    items = [tag("li", "", tag("b", "", name), f" {version}") for name, version in versions.items()]
    return _collapsed(f"{len(items)} packages", tag("ul", "packages", items))


# HTML elements


def _note(text: str) -> Html:
    return tag("p", "note", text)


def _warning(text: str) -> Html:
    return tag("p", "advice", text)


def _collapsed(title: str, *content: Any) -> Html:
    return tag("details", "", tag("summary", "", title), *content)


def _card(title: str, *content: Html | None, legend: Html | None = None) -> Html:
    return tag("figure", "card", tag("figcaption", "", tag("b", "", title), legend), *content)


def _legend(entries: Iterable[list[Any]]) -> Html:
    return tag("span", "legend", [tag("span", "", entry) for entry in entries])


def _tiles(figures: Iterable[tuple[str, str]]) -> Html:
    each = [tag("div", "", tag("dt", "", name), tag("dd", "", value)) for name, value in figures]
    return tag("dl", "tiles", each)


def _table(headings: Sequence[Any], rows: Iterable[Sequence[Any]], css_class: str = "") -> Html:
    """A table whose rows each start with their own heading."""
    head = tag("thead", "", tag("tr", "", [tag("th", "", one) for one in headings])) if headings else None
    body = []
    for name, *cells in rows:
        body.append(tag("tr", "", tag("th", "", name), [tag("td", "", cell) for cell in cells]))
    return tag("div", "scrolls", tag("table", css_class, head, tag("tbody", "", body)))


def _key_table(values: dict[str, Any]) -> Html:
    return _table([], ([_breakable(key), _format_value(value)] for key, value in values.items()), "keys")


def _breakable(key: str) -> Html:
    """Let a dotted key wrap after each dot."""
    return Html(join(key).replace(".", ".<wbr>"))


# Numbers as text


def _format_number(value: Any) -> str:
    if not is_number(value):
        return _ABSENT
    if abs(value) < 1e12 and (isinstance(value, int) or abs(value) >= 1000):
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.001 <= abs(value) < 10 or not value else f"{value:.4g}"


def _format_seconds(seconds: Any) -> str:
    if not is_number(seconds):
        return _ABSENT
    if seconds < 1:
        return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _format_percent(share: Any) -> str:
    return f"{share:.0%}" if is_number(share) else _ABSENT


def _format_size(count: Any) -> str:
    return format_bytes(count) if is_number(count) else _ABSENT


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
