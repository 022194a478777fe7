"""The commands that manage a project: new and update."""

import os
import sys
import textwrap
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from framework.host.errors import InputError, RunError
from framework.host.files import is_foreign, local_path
from framework.scaffold.create import (
    PRISTINE,
    Answers,
    check_free,
    checked_answer,
    create,
    find_project,
    new_project,
    questions,
    suits_compose,
)

if TYPE_CHECKING:
    from framework.scaffold.update import Plan

_DATA = "The kind of data: images (the default), table, arrays or custom."
_EXAMPLE = "Start from an example, such as text or lora, in place of --data."
_IMAGE = "The Docker base image; by default, PyTorch's CUDA runtime."
_LICENSE = "The licence of your code: none (the default), MIT or Apache-2.0."
_FOLDER = "The project; by default, the one that holds the working folder."


def new(
    folder: Annotated[str, Argument(metavar="DIR", help="A new or empty folder.")],
    name: Annotated[str | None, Option(help="The project's name; by default, the folder's.")] = None,
    data: Annotated[str | None, Option(help=_DATA)] = None,
    example: Annotated[str | None, Option(help=_EXAMPLE)] = None,
    base_image: Annotated[str | None, Option(help=_IMAGE)] = None,
    license: Annotated[str | None, Option(help=_LICENSE)] = None,
    no_input: Annotated[bool, Option("--no-input", help="Ask nothing: take the defaults.")] = False,
) -> None:
    """Start a project of your own, with its own copy of Crosstrain."""
    if not folder or is_foreign(folder):
        raise InputError(f"argument {folder or 'DIR'}: names no folder on this system. Give one: my-project")
    path = local_path(folder)
    given = {"project_name": name, "data": data, "base_image": base_image, "license": license}
    # Check the flags and the folder first, so that nobody answers the questions in vain.
    example = Answers.checked(given | {"example": example}).example
    if example and data:
        raise InputError("--data has no effect with --example, whose code reads its own. Remove one of them.")
    if example:
        del given["data"]
    check_free(path)
    folder_name = local_path(os.path.abspath(path)).name  # noqa: PTH100 - no links followed
    defaults = {"project_name": checked_answer("project_name", folder_name)}
    for key, answer in given.items():
        given[key] = answer or (defaults.get(key) if no_input else _ask(key, defaults.get(key)))
    answers = Answers.checked(given | {"example": example})
    create(path, new_project(answers))
    print(f"Made the project in {path}. To train on made-up data, run this in that folder:\n")
    print("    python train.py        or, with Docker:  docker compose up train\n")
    yours = f"put your data in {answers.package}/data.py" if answers.data == "custom" else "use your files"
    print(f"README.md shows how to {'install what the example needs' if example else yours}.")
    if not (answers.compose_name or suits_compose(folder_name)):
        line = f"COMPOSE_PROJECT_NAME={answers.distribution}"
        print(f"If Docker Compose refuses this folder's name, put this line in a file called .env: {line}")


def _ask(key: str, default: str | None) -> str:
    """Ask one question as Cookiecutter does, until the answer is valid."""
    from rich.prompt import Prompt

    offered, prompt = questions()[key], questions()["__prompts__"][key]
    while True:
        try:
            if isinstance(offered, str):
                return checked_answer(key, Prompt.ask(prompt, default=default or offered))
            choices = {str(number): choice for number, choice in enumerate(offered, 1)}
            labels = prompt if isinstance(prompt, dict) else {"__prompt__": prompt}
            menu = [f"    {number} - {labels.get(choice, choice)}" for number, choice in choices.items()]
            question = "\n".join([labels["__prompt__"], *menu, "    Choose from"])
            return checked_answer(key, choices[Prompt.ask(question, choices=list(choices), default="1")])
        except InputError as error:
            print(error, file=sys.stderr)
        except EOFError:
            print()
            raise InputError("The question got no answer. Add --no-input to take the defaults.") from None


def update(
    folder: Annotated[str, Argument(metavar="[DIR]", help=_FOLDER, show_default=False)] = ".",
    dry_run: Annotated[bool, Option("--dry-run", help="Show the changes, and make none.")] = False,
) -> None:
    """Bring a project to the installed Crosstrain, keeping your edits."""
    from framework.scaffold.update import update_project

    start = local_path(folder).resolve()
    project = find_project(start) if start.is_dir() else None
    if project is None:
        hint = "Run this in a project that `crosstrain new` or Cookiecutter made, or name one."
        raise InputError(f"{start}: is in no project, which has framework/ and {PRISTINE}. {hint}")
    plan = update_project(project, dry_run)
    if not plan.changes and plan.before == plan.after:
        print(f"{project} is up to date with Crosstrain {plan.after.version}.")
        return
    _print_plan(plan)
    conflicts = sum(change.verb == "conflict" for change in plan.changes)
    if dry_run:
        print("This was a dry run: nothing was changed.")
    elif conflicts:
        hint = "Where a file has <<<<<<< and >>>>>>>, keep the lines that you want, and remove the markers."
        files = "1 file has a conflict" if conflicts == 1 else f"{conflicts} files have conflicts"
        raise RunError(f"{files}; all others are up to date. {hint}")
    else:
        print(f"{project} is up to date. Run its tests.")


def _print_plan(plan: "Plan") -> None:
    from framework.scaffold.update import conflicts_in

    old, new = plan.before.version, plan.after.version
    print(f"From Crosstrain {old} to {new if new != old else 'the installed files of the same number'}:")
    # Conflicts come last, so that a long list does not scroll them away.
    for change in sorted(plan.changes, key=lambda change: change.verb == "conflict"):
        print(f"  {change.verb:<9}{change.name}{': ' * bool(change.why)}{change.why}", flush=True)
        for conflict in conflicts_in(change.content or b""):
            print(textwrap.indent(conflict, " " * 6), end="", flush=True)
    if any(change.name == "pyproject.toml" and change.content for change in plan.changes):
        hint = "outside Docker, run `pip install .` after the update."
        print(f"Dependencies may have changed: {hint}", flush=True)
