"""Sections that name a built-in or a callable, and pass it arguments."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, ValidationInfo, field_validator

from framework.config.section import Section, platform
from framework.config.values import shown
from framework.host.errors import suggestion

CALLABLE = "path/to/file.py:callable or package.module:callable"


def built_in_or_callable(*built_in: str, family: str = "") -> AfterValidator:
    """`family` is a prefix, after which stands a name that only its library can check."""

    def validate(name: str) -> str:
        if name in built_in or ":" in name or (family and name.startswith(family)):
            return name
        choices = ", ".join([*built_in, *[f"{family}NAME"] * bool(family), CALLABLE])
        raise ValueError(f"can't be {shown(name)}. {suggestion(name, built_in) or f'Give {choices}.'}")

    return AfterValidator(validate)


def _not_a_bare_file(name: str) -> str:
    if ":" not in name and name.endswith(".py"):
        raise ValueError(f"names a file, but nothing in it. Write {name}:callable.")
    return name


class MlflowArgs(Section):
    experiment: str | None = platform(None, "By default what MLflow's variables say, or else crosstrain.")
    tracking_uri: str | None = platform(None, "By default MLFLOW_TRACKING_URI, or else MLflow's own.")
    samples: bool = platform(False, "Whether the uploaded report shows samples of the data.")

    @field_validator("tracking_uri")
    @classmethod
    def _no_login(cls, uri: str | None) -> str | None:
        if uri and re.match(r"[\w+]+://[^/:]*:[^@]*@", uri):
            cure = "Remove it here, and set the variable MLFLOW_TRACKING_URI."
            raise ValueError(f"holds a login, which every run folder would record. {cure}")
        return uri


# These only report, so they are no part of the experiment.
BUILT_IN_CALLBACKS = {"mlflow": "framework.report.mlflow:MlflowReport"}


Reference = Annotated[str, built_in_or_callable()]
# The other names can be told only with torch.
TorchName = Annotated[str, AfterValidator(_not_a_bare_file)]


class NoArgs(Section):
    pass


class Component(Section):
    """A section that names something, and passes `args` to it."""

    name_key: ClassVar[str] = "name"
    built_in_args: ClassVar[dict[str, type[Section]]] = {}
    # These belong to one name, so they are not inherited by a file or override that changes it.
    tied_to_name: ClassVar[tuple[str, ...]] = ("args",)

    @field_validator("args", check_fields=False)
    @classmethod
    def _check_built_in_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if section := cls.built_in_args.get(info.data.get(cls.name_key, "")):
            section.model_validate(args)
        return args
