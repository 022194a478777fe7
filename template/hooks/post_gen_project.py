"""Fill the folder that Cookiecutter has made, with the same code that `crosstrain new` uses.

Cookiecutter renders each answer on its command line as a template. An answer may well contain Jinja's
usual delimiters, so cookiecutter.json sets others.
"""

import json
import sys
from pathlib import Path

CONTEXT = json.loads(r"""{@@ cookiecutter | tojson @@}""")


def main() -> None:
    Path("hook-has-not-run.txt").unlink()
    if sys.version_info < (3, 11):  # noqa: UP036 - this is Cookiecutter's Python
        sys.exit("Crosstrain needs Python 3.11 or later. Install Cookiecutter for such a Python.")
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path(CONTEXT["_repo_dir"]).parent))
    from framework.host.errors import InputError
    from framework.host.files import host_path
    from framework.scaffold.create import Answers, check_empty, new_project, write_tree

    folder = host_path(Path.cwd())
    try:
        check_empty(folder)
        write_tree(folder, new_project(Answers.checked(CONTEXT | {"example": CONTEXT["_example"]})))
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
