"""The template's config for tables against scikit-learn, on the same five folds of three real tables.

    python -m benchmarks.tables FOLDER [--seeds 0 1 2] [--set KEY=VALUE ...]

FOLDER holds penguins.csv, titanic.csv and mpg.csv of github.com/mwaskom/seaborn-data. Each fold is scored
with the last epoch's weights, so it has no say in the model. The status is 1 if a table is over two points
behind the better of scikit-learn's models.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from framework import Config, load_config, train
from framework.runs.loaders import source_of
from framework.scaffold.create import Answers, render

FOLDS, ALLOWED_POINTS = 5, 2


class Job(NamedTuple):
    table: str
    target: str
    ignored: list[str]
    is_regression: bool = False


JOBS = (
    Job("penguins", "species", []),
    Job("titanic", "survived", ["alive"]),
    Job("mpg", "mpg", ["name"], True),
)


def peers(job: Job) -> list[Any]:
    """Both have their default settings. Boosting takes categories and gaps as they are."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=numbers,
    )
    linear = Ridge() if job.is_regression else LogisticRegression(max_iter=1000)
    boosting = HistGradientBoostingRegressor if job.is_regression else HistGradientBoostingClassifier
    return [make_pipeline(encoder, linear), boosting(categorical_features="from_dtype", random_state=0)]


def our_score(config: Config, job: Job) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        summary = train(config)
    name = "val/r2" if job.is_regression else "val/accuracy"
    logged = map(json.loads, Path(summary["run_dir"], "metrics.jsonl").read_bytes().splitlines())
    return float([line[name] for line in logged if name in line][-1])


def fold_scores(job: Job, folder: Path, scratch: Path, overrides: Sequence[str]) -> list[list[float]]:
    """For each fold: Crosstrain's score, the linear model's, and gradient boosting's."""
    path, template = folder / f"{job.table}.csv", scratch / "my-data.yaml"
    template.write_bytes(render(Answers.checked({"data": "table"})).files["configs/my-data.yaml"])
    frame = pd.read_csv(path).drop(columns=job.ignored)
    target = frame.pop(job.target)
    frame = frame.astype(
        {name: float if pd.api.types.is_numeric_dtype(frame[name]) else "category" for name in frame}
    )
    settings = [f"data.args.target={job.target}", f"data.args.ignore={json.dumps(job.ignored)}"]
    settings += [f"task.name={'regression' if job.is_regression else 'classification'}"]
    settings += [f"data.folds={FOLDS}", "data.test_fraction=0", "run.device=cpu", "run.threads=1", *overrides]
    scores = []
    for fold in range(FOLDS):
        config = load_config(template, *settings, f"data.fold={fold}")
        config.data.root, config.run.dir = str(path), str(scratch / f"{job.table}-{fold}")
        splits = source_of(config).splits
        known, held = splits["train"].rows, splits["val"].rows
        assert len(known) + len(held) == len(frame), "a row was left out, so the rows' numbers differ"
        fitted = [model.fit(frame.iloc[known], target.iloc[known]) for model in peers(job)]
        theirs = [model.score(frame.iloc[held], target.iloc[held]) for model in fitted]
        scores.append([our_score(config, job), *theirs])
    return scores


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0], help="each draws other folds and weights"
    )
    parser.add_argument("--set", metavar="KEY=VALUE", nargs="+", default=[], help="changes to the config")
    options, status = parser.parse_args(arguments), 0
    print(
        "| Table | Seed | Score | Crosstrain | Linear | Boosting | Against the better |\n" + "|---" * 7 + "|"
    )
    for job in JOBS:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                scores = fold_scores(job, options.folder, Path(scratch), [f"seed={seed}", *options.set])
            means = 100 * np.mean(scores, axis=0)
            lead = means[0] - means[1:].max()
            cells = [job.table, seed, "R2" if job.is_regression else "accuracy", *map("{:.1f}".format, means)]
            print(f"| {' | '.join(map(str, cells))} | {lead:+.1f} |", flush=True)
            status |= bool(lead < -ALLOWED_POINTS)
    return status


if __name__ == "__main__":
    sys.exit(main())
