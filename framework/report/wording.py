"""Phrases about a run's scores that the console and the report share. It imports no torch."""

from collections.abc import Mapping
from typing import Any


def best_place(summary: Mapping[str, Any]) -> str:
    """An older run has recorded only the step."""
    step, epoch = summary["monitor"]["step"], summary.get("best_epoch")
    return f"epoch {epoch}, step {step:,}" if epoch else f"step {step:,}"


def interval_heading(details: Mapping[str, Any]) -> str:
    return f"95% interval, by {details['groups']:,} groups" if details.get("groups") else "95% interval"


def metric_scope(details: Mapping[str, Any], metric: str) -> str:
    """Which classes a metric of classification is about."""
    if count := details.get("averaged", {}).get(metric):
        return f"mean over {count:,} of {len(details['classes']):,} classes"
    return f"positive class: {details['positive']}" if "positive" in details and metric != "accuracy" else ""
