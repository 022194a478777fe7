"""Opens a table whose rows are to be predicted."""

from contextlib import suppress
from pathlib import Path

from framework.config.schema import DataConfig, TableArgs
from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore
from framework.data.preprocessing import Preprocessing
from framework.data.sources.table import read_table_inputs
from framework.host.errors import InputError
from framework.inference.task_inputs import Refuse


def open_table(
    path: Path, data: DataConfig, preprocessing: Preprocessing, refuse: Refuse
) -> ImageFiles | ArrayStore:
    """The features that the run was trained on, or else the image files that the table lists."""
    args = TableArgs.model_validate(data.args if data.source == "table" else {})

    def read(missing: str) -> ImageFiles | ArrayStore:
        chosen = args.model_copy(update={"missing": missing})
        return read_table_inputs(path, chosen, preprocessing.columns, preprocessing.categorical)

    if preprocessing.columns and args.missing == "fill":
        return read("fill")
    with suppress(InputError):
        return read("raise")
    # This names the rows that lack a value. Any other error is raised again.
    store = read("skip")
    refuse(f"{path}: the rows that lack a value have no prediction. Fill them in.")
    return store
