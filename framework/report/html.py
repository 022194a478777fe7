"""The HTML report of one run or several."""

import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from framework.config.edit import settings_of
from framework.config.schema import Config
from framework.host.errors import InputError
from framework.host.files import host_path, local_path, why_path_refused, why_unwritable, write_atomically
from framework.host.resources import format_bytes
from framework.report.run_files import (
    OPENING,
    RECORD,
    REPORT,
    SWEEP_RECORD,
    Curve,
    StoredRun,
    is_number,
    is_run,
    is_someone_elses,
    read_runs,
    section,
    shown_settings,
    without_logins,
    without_secrets,
)

log = logging.getLogger("crosstrain")

ABSENT = "\N{EN DASH}"

# One size, which fits a phone and a third of a desktop's width.
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 210, 46, 342, 8, 176
MOST_CHARTS, MOST_POINTS, MOST_DOTTED, COLOURS = 12, 400, 16, 8
_DASHES = (None, "6 3", "1 4", "8 4 1 4")

MOST_CLASSES = 16
_PICTURE = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+")
_NOUNS = {"classification": "class", "multilabel": "label", "regression": "target"}

# The key in summary.json, its name here, and its colour.
_PHASES = [
    ("startup", "start-up", 4),
    ("data_wait", "waiting for data", 1),
    ("compute", "computing", 0),
    ("evaluation", "evaluation", 2),
    ("checkpoints", "checkpoints", 5),
    ("other", "other", 7),
]

MOST_METRICS = 12
_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
_STATES = {"finished": "good", "failed": "bad"}


class Html(str):
    """Markup, as against text."""


def joined(*parts: Any) -> Html:
    """Lists are unpacked, and None is left out."""
    return Html("".join(_markup(part) for part in parts if part is not None))


def _markup(part: Any) -> str:
    if isinstance(part, list):
        return joined(*part)
    return part if isinstance(part, Html) else escape(without_logins(str(part)))


def tag(name: str, kind: str = "", /, *children: Any, **attributes: Any) -> Html:
    """`kind` is its CSS class."""
    given = {"class": kind or None, **attributes}.items()
    listed = "".join(f' {key.replace("_", "-")}="{_markup(str(v))}"' for key, v in given if v is not None)
    return Html(f"<{name}{listed}>" + ("" if name == "img" else f"{joined(*children)}</{name}>"))


def note(text: str) -> Html:
    return tag("p", "note", text)


def folded(title: str, *content: Any) -> Html:
    return tag("details", "", tag("summary", "", title), *content)


def table(heads: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str = "") -> Html:
    head = tag("thead", "", tag("tr", "", [tag("th", "", one) for one in heads])) if heads else None
    body = [tag("tr", "", tag("th", "", name), [tag("td", "", one) for one in rest]) for name, *rest in rows]
    return tag("div", "scrolls", tag("table", kind, head, tag("tbody", "", body)))


def tiles(figures: Iterable[tuple[str, str]]) -> Html:
    each = [tag("div", "", tag("dt", "", name), tag("dd", "", value)) for name, value in figures]
    return tag("dl", "tiles", each)


def figure(value: Any) -> str:
    if not is_number(value):
        return ABSENT
    if abs(value) < 1e12 and (isinstance(value, int) or abs(value) >= 1000):
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.001 <= abs(value) < 10 or not value else f"{value:.4g}"


def duration(seconds: Any) -> str:
    if not is_number(seconds):
        return ABSENT
    if seconds < 1:
        return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def percent(share: Any) -> str:
    return f"{share:.0%}" if is_number(share) else ABSENT


class Line(NamedTuple):
    name: str
    style: int
    curve: Curve


def swatch(style: int) -> Html:
    return tag("svg", "swatch", _stroke("M1 5H21", style), viewBox="0 0 22 10")


def curves(runs: Sequence[StoredRun]) -> Html:
    """One run has its splits in one chart. Several have a chart for each split."""
    charts: dict[str, list[Line]] = defaultdict(list)
    for number, run in enumerate(runs):
        for key, curve in run.curves.items():
            split, _, metric = key.partition("/")
            if split != "test" and len(runs) > 1:
                charts[key].append(Line(run.name, number, curve))
            elif split != "test":
                charts[metric].append(Line(split, int(split == "val"), curve))
    if not charts:
        return note("Nothing has been logged yet.")

    def place(title: str) -> tuple[bool, bool, bool]:
        is_of_one_class = title.count("/") > (len(runs) > 1)
        return is_of_one_class, title.split("/")[-1] == "lr", title.startswith("train/")

    titles = sorted(charts, key=place)
    shown = [_card(title, charts[title], len(runs) == 1) for title in titles[:MOST_CHARTS]]
    rest = len(titles) - len(shown)
    return joined(
        _legend([Line(run.name, number, []) for number, run in enumerate(runs)]) if len(runs) > 1 else None,
        tag("div", "charts", shown),
        note(f"{rest:,} more metric(s) are in metrics.jsonl and TensorBoard.") if rest else None,
    )


def _legend(lines: Sequence[Line]) -> Html:
    return tag("span", "legend", [tag("span", "", swatch(line.style), line.name) for line in lines])


def _card(title: str, lines: list[Line], has_legend: bool) -> Html:
    title = "learning rate" if title in ("lr", "train/lr") else title
    faults = sum(value is None for line in lines for _, value in line.curve)
    most = max(40, min(MOST_POINTS, 8 * MOST_POINTS // len(lines)))
    chart = _chart(title, [line._replace(curve=_thinned(line.curve, most)) for line in lines])
    caption = tag("figcaption", "", tag("b", "", title), _legend(lines) if has_legend else None)
    return tag("figure", "card", caption, chart, note(f"{faults:,} value(s) not finite.") if faults else None)


def _thinned(curve: Curve, most: int) -> Curve:
    """The lowest and highest point of each stretch stay, so that no spike is lost."""
    if len(curve) <= most:
        return curve
    kept, length = [curve[0]], math.ceil(2 * len(curve) / most)
    for start in range(0, len(curve), length):
        finite = [(value, step) for step, value in curve[start : start + length] if value is not None]
        extremes = sorted((step, value) for value, step in {min(finite), max(finite)}) if finite else None
        kept += extremes or [curve[start]]
    return [*kept, curve[-1]]


def _chart(title: str, lines: list[Line]) -> Html | None:
    values = [value for line in lines for _, value in line.curve if value is not None]
    if not values:
        return None
    # A learning rate is meant to end near zero.
    is_log = min(values) > 0 and max(values) > 200 * min(values) and title != "learning rate"

    def level(value: float) -> float:
        return math.log10(value) if is_log else max(-1e300, min(value, 1e300))

    levels = _ticks(level(min(values)), level(max(values)), whole=is_log)
    last = max(1, *(step for line in lines for step, _ in line.curve))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last, 1)

    def y(level: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * ((level - levels[0]) / (levels[-1] - levels[0])), 1)

    parts = [tag("path", "rule", d="".join(f"M{LEFT} {y(one)}H{RIGHT}" for one in levels))]
    for one in levels:
        label = _short(float(f"1e{one:.0f}") if is_log else one)
        parts.append(tag("text", "end", label, x=LEFT - 6, y=y(one) + 4))
    for step in (one for one in _ticks(0, last, whole=True) if one <= last):
        parts.append(tag("text", "", _short(step), x=x(step), y=BOTTOM + 16))
    parts.append(tag("text", "", "step" + " (values on a log scale)" * is_log, x=x(last / 2), y=HEIGHT - 3))
    for line in lines:
        path, dots = "", ""
        for _, stretch in groupby(line.curve, lambda point: point[1] is None):
            points = [f"{x(step)} {y(level(value))}" for step, value in stretch if value is not None]
            path += f"M{'L'.join(points)}" if points else ""
            if len(points) == 1 or (len(line.curve) <= MOST_DOTTED and len(lines) <= COLOURS):
                dots += "".join(f"M{point}h0" for point in points)
        dotted = tag("path", f"line dots c{line.style % COLOURS}", d=dots) if dots else None
        parts.append(tag("g", "", tag("title", "", line.name), _stroke(path, line.style), dotted))
    return tag("svg", "chart", parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)


def _stroke(path: str, style: int) -> Html:
    dashes = _DASHES[style // COLOURS % len(_DASHES)]
    return tag("path", f"line c{style % COLOURS}", d=path, stroke_dasharray=dashes)


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Round numbers, from `low` or below to `high` or above."""
    if high - low <= max(1e-4 * abs(high), 1e-300):
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(next(power * one for one in (1, 2, 5, 10, 20) if 5 * power * one >= high - low), whole)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _short(value: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}".replace("e-0", "e-").replace("e+", "e")


def batch(run: StoredRun) -> Html:
    if not (seen := section(run.exhibits, "batch")):
        return note("No batch is stored. A run that has taken a step stores one as it ends.")
    columns = "name", "shape", "dtype", "range", "values"
    rows = [[str(field[name]) for name in columns] for field in seen["fields"]]
    fields = table(["part", "shape", "type", "range", "first sample"], rows, "values")
    if not seen["samples"]:
        return fields
    pictures = [_picture(one, tag("span", "", str(one["label"]))) for one in seen["samples"]]
    how = "stretched from black to white" if seen["is_stretched"] else "with the normalisation undone"
    caption = note(f"The first {len(pictures)} samples of a training batch, after augmentation, {how}.")
    return joined(tag("div", "gallery", pictures), caption, folded("Shapes and values", fields))


def classes(run: StoredRun) -> Html | None:
    if run.has_own_task:
        return None
    if run.status != "finished":
        return note("These, and the worst mistakes, come when the run has finished.")
    return _by_split(run, run.scores, _classes) or note("No figures are stored for a val or test set.")


def mistakes(run: StoredRun) -> Html | None:
    return _by_split(run, section(run.exhibits, "mistakes"), _mistakes)


def _by_split(run: StoredRun, stored: dict[str, Any], show: Any) -> Html | None:
    """The test set is in view, and the val set is folded away below it."""
    splits = [split for split in run.splits[::-1] if split in stored]
    if not splits:
        return None
    first, *others = (show(stored[split], split) for split in splits)
    return joined(first, [folded("On the val set", other) for other in others])


def _classes(details: dict[str, Any], split: str) -> Html:
    figures, columns, noun = details["classes"], [*details["mean"], "count"], _NOUNS[details["task"]]
    names, title = list(figures), f"Each {noun} of the {split} set"
    if len(names) > MOST_CLASSES:
        key = "r2" if noun == "target" else "f1"
        scored = [name for name in names if figures[name][key] is not None]
        names = sorted(scored, key=lambda name: figures[name][key])[:MOST_CLASSES]
        title = f"The weakest {len(names)} of {len(figures):,}, on the {split} set"
    rows = [[name, *(figure(figures[name][column]) for column in columns)] for name in names]
    rows += [[tag("b", "", "mean"), *map(figure, details["mean"].values()), ""]] * (len(figures) > 1)
    listed = tag("figure", "card", _caption(title), table([noun, *columns], rows, "numbers"))
    return tag("div", "pair", _confusion(details, split) if "confusion" in details else None, listed)


def _caption(title: str) -> Html:
    return tag("figcaption", "", tag("b", "", title))


def _confusion(details: dict[str, Any], split: str) -> Html | None:
    confusion, names = details["confusion"], list(details["classes"])
    legend = "A row is the true class, and a column the model's answer."
    if len(names) > MOST_CLASSES:
        pairs = [(true, name) for true, row in confusion.items() for name in row if name != true]
        pairs.sort(key=lambda pair: -confusion[pair[0]][pair[1]])
        names = list(dict.fromkeys(name for pair in pairs for name in pair))[:MOST_CLASSES]
        legend += f" Of {len(details['classes']):,} classes, these are in the commonest mistakes."
    if not names:
        return None
    rows = []
    for true in names:
        row = confusion.get(true, {})
        cells = [_cell(row.get(name, 0), sum(row.values()), true, name) for name in names]
        rows.append(tag("tr", "", tag("th", "", tag("span", "", true), title=true), cells))
    upright = "" if max(map(len, names)) <= 3 else "turned"
    heads = tag("tr", upright, tag("th"), [tag("th", "", tag("span", "", one), title=one) for one in names])
    matrix = tag("div", "scrolls", tag("table", "matrix", tag("thead", "", heads), tag("tbody", "", rows)))
    return tag("figure", "card", _caption(f"Confusion matrix of the {split} set"), matrix, note(legend))


def _cell(count: int, total: int, true: str, answer: str) -> Html:
    if not count:
        return tag("td")
    # The root keeps a rare mistake in view.
    shade = f"--shade:{0.08 + 0.52 * (count / total) ** 0.5:.2f}"
    kind = "right" if true == answer else "wrong"
    return tag("td", kind, figure(count), style=shade, title=f"{true} taken for {answer}: {count:,}")


def _mistakes(found: list[dict[str, Any]], split: str) -> Html:
    if not found:
        return note(f"The model made no mistake on the {split} set.")
    caption = note(f"The wrong answers with the highest loss on the {split} set. Look for wrong labels here.")
    if all(one["picture"] for one in found):
        return joined(tag("div", "gallery wide", [_pictured_mistake(one) for one in found]), caption)
    heads = {"name": "sample", "truth": "truth", "answer": "answer", "confidence": "confidence"}
    heads |= {"loss": "loss", "input": "input, as the model got it"}
    if all(one["confidence"] is None for one in found):
        del heads["confidence"]
    shown: dict[str, Any] = {"confidence": percent, "loss": figure}
    rows = [[shown.get(key, str)(one[key]) for key in heads] for one in found]
    return joined(table(list(heads.values()), rows, "values"), caption)


def _pictured_mistake(one: dict[str, Any]) -> Html:
    sure = "" if one["confidence"] is None else f" ({percent(one['confidence'])})"
    return _picture(
        one,
        tag("span", "", tag("small", "", "truth "), tag("b", "", str(one["truth"]))),
        tag("span", "", tag("small", "", "answer "), tag("b", "bad", str(one["answer"])), sure),
        tag("small", "", str(one["name"]), title=f"loss {figure(one['loss'])}"),
    )


def _picture(sample: dict[str, Any], *caption: Html) -> Html:
    if not _PICTURE.fullmatch(source := sample["picture"]):
        raise ValueError("a picture is not one")
    image = tag("img", "coarse" if source.startswith("data:image/png") else "", src=source, alt="")
    return tag("figure", "", image, tag("figcaption", "", *caption))


def settings_of_one(run: StoredRun) -> Html:
    if not run.settings:
        return note("No settings are stored.")
    settings = _settings(run)
    chosen = {key: value for key, value in settings.items() if value != _defaults().get(key)}
    facts = {name: value for name, value in _facts(run).items() if value is not None}
    made = _facts_card("Code and machine", _listed(facts), _starts(run), _packages(run))
    every = folded(f"All {len(settings)} settings", _listed(settings))
    return tag("div", "pair", _facts_card("Settings that are not the default", _listed(chosen), every), made)


def settings_of_several(runs: Sequence[StoredRun]) -> Html:
    known = [run for run in runs if run.settings]
    return _differences(known, [_settings(run) for run in known]) or note("The runs have the same settings.")


def machines_of_several(runs: Sequence[StoredRun]) -> Html:
    known = [run for run in runs if run.environment]
    if not known:
        return note("No run has recorded them.")
    imported = {str(name) for run in known for name in run.environment.get("imported", ())}
    facts = [
        _facts(run) | {name: one for name, one in _versions(run).items() if name in imported} for run in known
    ]
    own = "weights sha256", "parameters"
    facts = [{name: one for name, one in each.items() if name not in own} for each in facts]
    first = {name: one for name, one in _facts(known[0]).items() if one is not None}
    shared = {name: one for name, one in first.items() if all(each.get(name) == one for each in facts)}
    return joined(_differences(known, facts), folded("What the runs share", _listed(shared)))


@cache
def _defaults() -> dict[str, Any]:
    return shown_settings(settings_of(Config()))


def _settings(run: StoredRun) -> dict[str, Any]:
    """A setting that is newer than the run had its default."""
    own = shown_settings(run.settings)
    return own | {key: one for key, one in _defaults().items() if key not in own and one is not None}


def _differences(runs: Sequence[StoredRun], values: list[dict[str, Any]]) -> Html | None:
    keys = dict.fromkeys(key for each in values for key in each)
    differing = [key for key in keys if any(each.get(key) != values[0].get(key) for each in values)]
    if not differing:
        return None
    grid = [["", *(run.name for run in runs)]]
    grid += [[_breakable(key), *(_text(each.get(key, ABSENT)) for each in values)] for key in differing]
    # The longer side runs down the page.
    heads, *rows = grid if len(differing) >= len(runs) else list(map(list, zip(*grid, strict=True)))
    return table(heads, rows)


def _facts(run: StoredRun) -> dict[str, Any]:
    environment, platform, data = run.environment, run.platform, section(run.summary, "data")
    commit = environment.get("commit")
    sizes, machine = section(data, "sizes"), section(run.exhibits, "machine")
    return {
        "commit": commit and f"{commit[:12]}{', with changes' if environment.get('uncommitted') else ''}",
        **{name: platform.get(name) for name in ("crosstrain", "torch", "python", "os", "device")},
        **{name: platform.get(name) for name in ("precision", "processes", "threads", "workers")},
        "usable CPUs": machine.get("usable_cpus"),
        "host's memory": machine.get("memory_bytes") and format_bytes(machine["memory_bytes"]),
        "base image": environment.get("base_image"),
        "samples": ", ".join(f"{figure(sizes[one])} {one}" for one in run.splits if one in sizes) or None,
        "data fingerprint": str(data.get("fingerprint", ""))[:12] or None,
        "parameters": run.summary.get("parameters") and figure(run.summary["parameters"]),
        "weights sha256": run.summary.get("weights_sha256"),
    }


def _starts(run: StoredRun) -> Html:
    rows = []
    for start in run.starts:
        # The keys alone: an earlier value may be a secret.
        changed = ", ".join(str(change).partition(":")[0] for change in start.get("changes", ()))
        rows.append([str(start.get("time")), figure(start.get("step")), changed or ABSENT])
    return folded(f"{len(rows)} start{'s' * (len(rows) != 1)}", table(["time", "step", "changed"], rows))


def _versions(run: StoredRun) -> dict[str, Any]:
    return section(run.environment, "packages")


def _packages(run: StoredRun) -> Html:
    versions = [tag("li", "", tag("b", "", name), f" {one}") for name, one in _versions(run).items()]
    return folded(f"{len(versions)} packages", tag("ul", "packages", versions))


def _facts_card(title: str, *content: Html) -> Html:
    return tag("figure", "card", tag("figcaption", "", tag("b", "", title)), *content)


def _listed(values: dict[str, Any]) -> Html:
    return table([], ([_breakable(key), _text(value)] for key, value in values.items()), "keys")


def _breakable(key: str) -> Html:
    return Html(joined(key).replace(".", ".<wbr>"))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def time_of_one(run: StoredRun) -> Html:
    if not (measured := section(run.summary, "measured")):
        return note("This run has no measurements. A run stores them as it ends.")
    seconds, steps = _seconds(run), section(measured, "step_seconds")
    usual = f"{duration(steps.get('p10'))} to {duration(steps.get('p90'))}"
    figures = {
        "samples a second": figure(measured.get("samples_per_second")),
        "data wait in training": percent(run.summary.get("data_wait_share")),
        "median step": duration(steps.get("median")),
        "80% of steps": usual,
        "slowest step": duration(steps.get("max")),
        "CPU use": percent(measured.get("cpu_share")),
        "disk wait": percent(measured.get("disk_wait_share")),
        "memory": _size(measured.get("memory_bytes")),
        "shared memory": _size(measured.get("shared_memory_bytes")),
        "GPU use": percent(measured.get("gpu_use")),
        "GPU memory": _size(measured.get("gpu_memory_bytes")),
    }
    known = tiles((name, value) for name, value in figures.items() if ABSENT not in value)
    amounts = {key: f" {duration(one)}" for key, one in seconds.items()}
    card = tag("div", "card timing", _bar(seconds, sum(seconds.values())), _time_legend(amounts), known)
    scope = note("These figures are of the run's latest start.") if len(run.starts) > 1 else None
    is_debug = section(run.settings, "run").get("debug")
    quiet = "Under run.debug, speed is not judged." if is_debug else "The measurements call for no change."
    return joined(card, _advice(run, "") or note(quiet), scope)


def time_of_several(runs: Sequence[StoredRun]) -> Html:
    if not (longest := max(sum(_seconds(run).values()) for run in runs)):
        return note("These runs have no measurements. A run stores them as it ends.")
    rows = [
        [
            run.name,
            _bar(_seconds(run), longest),
            figure(section(run.summary, "measured").get("samples_per_second")),
            percent(run.summary.get("data_wait_share")),
        ]
        for run in runs
    ]
    bars = table(["run", "", "samples/s", "data wait"], rows, "numbers bars")
    legend = _time_legend({key: "" for run in runs for key in _seconds(run)})
    return joined(legend, bars, [_advice(run, f"{run.name}: ") for run in runs])


def _seconds(run: StoredRun) -> dict[str, float]:
    given = section(run.summary, "measured", "seconds")
    return {key: given[key] for key, _, _ in _PHASES if is_number(given.get(key)) and given[key] > 0}


def _bar(seconds: dict[str, float], whole: float) -> Html:
    parts, start = [], 0.0
    for key, name, colour in (phase for phase in _PHASES if phase[0] in seconds):
        width, title = 100 * seconds[key] / whole, tag("title", "", f"{name}: {duration(seconds[key])}")
        parts.append(
            tag("rect", f"c{colour}", title, x=f"{start:.2f}%", width=f"{width:.2f}%", height="100%")
        )
        start += width
    return tag("svg", "bar", parts, role="img", aria_label="where the time went")


def _time_legend(amounts: dict[str, str]) -> Html:
    entries = [
        tag("span", "", tag("i", f"c{colour}"), name, tag("b", "", amounts[key]))
        for key, name, colour in _PHASES
        if key in amounts
    ]
    return tag("span", "legend", entries)


def _advice(run: StoredRun, prefix: str) -> list[Html]:
    return [tag("p", "advice", prefix, str(sentence)) for sentence in run.summary.get("advice") or []]


def _size(count: Any) -> str:
    return format_bytes(count) if is_number(count) else ABSENT


def page(runs: Sequence[StoredRun]) -> str:
    if len(runs) == 1:
        (run,) = runs
        title, parts = run.name, [_part("", _overview, run), _part("Curves", curves, runs)]
        parts += [
            _part("Where the time went", time_of_one, run),
            _part("A batch, as the model saw it", batch, run),
            _part("Scores in detail", classes, run),
            _part("The worst mistakes", mistakes, run),
            _part("How it was made", settings_of_one, run),
        ]
    else:
        title, parts = f"{len(runs)} runs compared", [_part("", _results, runs)]
        parts += [
            _part("Settings that differ", settings_of_several, runs),
            _part("Curves", curves, runs),
            _part("Where the time went", time_of_several, runs),
            _part("Code, machine and packages", machines_of_several, runs),
        ]
    style = Html(host_path(__file__).with_name("style.css").read_text("utf-8"))
    head = joined(Html(_HEAD), tag("title", "", title), tag("style", "", style))
    body = tag("main", "", tag("p", "maker", "Crosstrain report"), tag("h1", "", title), parts)
    return f"{OPENING}{head}</head>\n<body>{body}</body></html>\n"


def _part(title: str, make: Callable[[Any], Html | None], subject: Any) -> Html | None:
    try:
        content = make(subject)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        content = _warning(f"This part is left out, as its data is damaged ({type(error).__name__}).")
    return content and tag("section", "", tag("h2", "", title) if title else None, content, Html("\n"))


def _overview(run: StoredRun) -> Html:
    model, data = section(run.settings, "model").get("name"), section(run.settings, "data").get("source")
    facts = [f"{model} on {data}"] * bool(model) + [f"{figure(run.steps)} steps"]
    if is_number(seconds := run.summary.get("seconds")):
        facts.append(duration(seconds))
    if run.starts:
        facts.append(f"started {run.starts[0]['time'][:16].replace('T', ' ')} UTC")
    remarks = []
    if not run.summary:
        remarks.append("It is still running, or it was killed. These are the latest values that it logged.")
    if reason := run.summary.get("stopped_early"):
        remarks.append(f"It stopped early: {reason}.")
    if run.summary.get("final_checkpoint") == "best":
        remarks.append(f"It went back to its best weights, from step {run.summary['monitor']['step']}.")
    if skipped := run.summary.get("skipped_steps"):
        remarks.append(f"It skipped {skipped} step(s), whose numbers were not finite.")
    if "test" in run.splits and (skipped := section(run.summary, "skipped_samples").get("count")):
        remarks.append(f"It skipped {skipped} sample(s) that could not be read.")
    metrics = run.metrics
    figures = tiles((name, figure(metrics[name])) for name in _metric_names([run]))
    facts_line = tag("p", "facts", _status(run), " \N{MIDDLE DOT} ".join(facts))
    return joined(facts_line, _troubles(run, ""), figures, note(" ".join(remarks)) if remarks else None)


def _results(runs: Sequence[StoredRun]) -> Html:
    names, rows = _metric_names(runs), []
    for number, run in enumerate(runs):
        metrics, lasted = run.metrics, duration(run.summary.get("seconds"))
        figures = [figure(metrics.get(name)) for name in names]
        rows.append([joined(swatch(number), run.name), *figures, figure(run.steps), lasted, _status(run)])
    results = table(["run", *names, "steps", "time", "status"], rows, "numbers")
    return joined(results, [_troubles(run, f"{run.name}: ") for run in runs])


def _metric_names(runs: Sequence[StoredRun]) -> list[str]:
    """The monitored metric leads each split, and a value for each class comes last."""
    monitored = {str(section(run.summary, "monitor").get("name")).partition("/")[2] for run in runs}
    # A comparison is for choosing, which is done on val.
    order = ["val", "train", "test"] if len(runs) > 1 else ["test", "val", "train"]

    def place(name: str) -> tuple[bool, int, bool]:
        split, _, metric = name.partition("/")
        return "/" in metric, order.index(split) if split in order else 3, metric not in monitored

    return sorted(dict.fromkeys(name for run in runs for name in run.metrics), key=place)[:MOST_METRICS]


def _status(run: StoredRun) -> Html:
    return tag("span", f"status {_STATES.get(run.status, '')}", run.status)


def _troubles(run: StoredRun, prefix: str) -> list[Html]:
    error = run.summary.get("error")
    errors = [tag("pre", "error", prefix, without_secrets(str(error), run.settings)[:2000])] if error else []
    return errors + [_warning(prefix + text) for text in run.notes]


def _warning(text: str) -> Html:
    return tag("p", "advice", text)


def write_report(runs: Sequence[Path], output: Path, *, hide_test: bool = False) -> None:
    """What a folder lacks is noted in the page. `hide_test` leaves out all about the test split."""
    # A file's name need not be valid text.
    content = page(read_runs(runs, hide_test)).encode(errors="backslashreplace")
    with write_atomically(output) as file:
        file.write(content)


def report_on(names: Sequence[str], named_output: str | None = None) -> Path:
    """For the command: it checks what the user has typed. Returns the file that it wrote."""
    runs = [_run_folder(name) for name in _without_sweeps(names)]
    if named_output is None:
        output = runs[0] / REPORT if len(runs) == 1 else local_path(REPORT)
    else:
        output = local_path(named_output)
    if problem := _why_refused(output, is_named=named_output is not None):
        raise InputError(f"{output}: {problem}. Name another file with --output.")
    write_report(runs, output)
    return output


def _without_sweeps(names: Sequence[str]) -> list[str]:
    """`runs/*` names those too. Each has a report of its own, which keeps its trials' test scores hidden."""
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
    inner = min(
        (file.parent for depth in ("*", "*/*") for file in folder.glob(f"{depth}/{RECORD}")), default=None
    )
    cure = f"Name the runs inside it, such as {inner}." if inner else "Name a folder that `train` has made."
    raise InputError(f"{folder}: is not a run, as it has no {RECORD}. {cure}")


def _why_refused(output: Path, is_named: bool) -> str | None:
    if os.path.exists(output) and not os.path.isfile(output):  # noqa: PTH110, PTH113 - never raise
        return "is a folder or a device, not a file"
    if not is_named and is_someone_elses(output):
        return "is not a report of Crosstrain's, so it was left alone"
    if output.suffix.lower() not in (".html", ".htm") and any(map(is_run, output.resolve().parents)):
        return "would be among a run's own files, and does not end in .html"
    if reason := why_path_refused(output) or why_unwritable(output.parent):
        return f"can't be written ({reason})"
    return None
