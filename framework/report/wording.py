"""Phrases about a run's scores that the console and the report share. It imports no torch."""

from collections.abc import Mapping
from typing import Any


def best_place(summary: Mapping[str, Any]) -> str:
    """An older run has recorded only the step."""
    step, epoch = summary["monitor"]["step"], summary.get("best_epoch")
    return f"epoch {epoch}, step {step:,}" if epoch else f"step {step:,}"


def scope_of_metrics(details: Mapping[str, Any]) -> str:
    """Which classes the metrics of classification are about. Nothing for another task."""
    if details["task"] != "classification" or "overall" not in details:
        return ""
    if "positive" in details:
        return f"The positive class is {details['positive']}."
    present = sum(one["count"] > 0 for one in details["classes"].values())
    if (count := len(details["classes"])) == 2:
        return "f1 and average_precision are means over both classes. For one's own, set task.args.positive."
    absent = f", of which {present:,} of {count:,} occur" if present < count else ""
    return f"Metrics other than loss and accuracy are means over the classes{absent}."
