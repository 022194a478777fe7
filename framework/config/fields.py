"""Building blocks of the config schema: the base class of sections, field types, and hints for errors."""

import json
import re
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from framework.host.errors import suggestion
from framework.host.files import is_address, why_path_refused, why_windows_refuses

# The keys and list indices that lead to a setting, such as ("callbacks", 0, "name").
KeyPath = tuple[Any, ...]

CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]")
_LOOK_ALIKES = {"\u00a0": "no-break space", "\u3000": "full-width space", "\uff1a": "full-width colon"}
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_AtLeastOne = Annotated[int, Field(ge=1)]
_AtLeastZero = Annotated[int, Field(ge=0)]


def experiment(default: Any, description: str) -> Any:
    """A setting that decides the result."""
    return Field(default, description=description, json_schema_extra={"x-setting": "experiment"})


def platform(default: Any, description: str) -> Any:
    """A setting that decides only how fast the result arrives, or where it is kept."""
    return Field(default, description=description, json_schema_extra={"x-setting": "platform"})


class Section(BaseModel):
    """A mapping in the config. Unknown keys are errors, and assignments are validated."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _fill_empty_sections(cls, data: Any) -> Any:
        """A section that is empty, as when all its lines are commented out, takes the defaults."""
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or not cls.is_heading(key)}

    @classmethod
    def is_heading(cls, key: Any) -> bool:
        """Whether `key` holds a section, mapping or list, and can't be null."""
        field = cls.model_fields.get(key)
        return field is not None and bool(field.default_factory or isinstance(field.default, dict | list))

    @classmethod
    def subsection(cls, key: Any) -> "type[Section] | None":
        """The class of the section under `key`, or None if that is no section."""
        field = cls.model_fields.get(key)
        kinds = (field.annotation, *get_args(field.annotation)) if field else ()
        return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)

    @classmethod
    def key_paths(cls) -> list[KeyPath]:
        """The path of every section and setting at or below this one."""
        paths: list[KeyPath] = []
        for key in cls.model_fields:
            inner = cls.subsection(key)
            paths += [(key,), *((key, *path) for path in (inner.key_paths() if inner else ()))]
        return paths


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def lookup(data: Any, path: KeyPath) -> Any:
    """The value at `path` in nested mappings and lists, or None."""
    for key in path:
        try:
            data = data[key] if isinstance(data, dict | list) else None
        except (LookupError, TypeError):
            return None
    return data


def format_value(value: object) -> str:
    """A value as it would be written in YAML, shortened for a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def choice_hint(value: object, choices: list[str]) -> str:
    """Suggest the closest of `choices`, or else list them all."""
    return suggestion(str(value), choices) or f"Choose from: {', '.join(choices)}."


def look_alike_hint(text: str, where: str = "") -> str:
    """A hint if `text` has a character that looks like a space or colon, as pasted text often does."""
    odd = next((name for character, name in _LOOK_ALIKES.items() if character in text), None)
    return f"Replace the {odd}{where} with the ASCII one." if odd else ""


def _expects(description: str, *, flag: bool = False) -> WrapValidator:
    """Replace pydantic's errors for a type with one: "must be `description`"."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            # Pydantic would accept true as the number 1.
            if flag or not isinstance(value, bool):
                return handler(value)
        except ValidationError:
            pass
        raise ValueError(f"must be {description}, not {format_value(value)}.{_spelling_hint(value)}")

    return WrapValidator(validate)


def _spelling_hint(value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    if text.lower() in ("none", "nil"):
        return " Write null for no value."
    if re.fullmatch(r"[-+]?\d+(,\d+)+(\.\d+)?", text):
        return " Write numbers with a decimal point and no commas."
    if re.fullmatch(r"[\d.]+ ?%", text):
        return " Write a share as a fraction, such as 0.1."
    return ""


def name_error(folder: str) -> str | None:
    """If this system refuses a folder's name, the message that follows the setting's key."""
    reason = why_path_refused(folder)
    return reason and f"is a path that Windows refuses: {reason}. Choose another name."


def _check_path(text: str, info: ValidationInfo) -> str:
    # A run creates these folders. Any other path is only read, or may be meant for another system.
    is_created = info.field_name in ("dir", "cache_dir")
    if is_created and is_address(text):
        raise ValueError("is an address, but must be a folder of this machine.")
    # Accept these names, so that `check --as windows` can go on and report them.
    if is_created and info.context and info.context.get("for_any_system") and why_windows_refuses(text):
        return text
    if CONTROL_CHARACTERS.search(text):
        hint = "Put a Windows path in single quotes."
        raise ValueError(f"has a control character: {format_value(text)}. {hint}")
    if not text.strip():
        raise ValueError("is empty. Name a folder; the working folder is '.'.")
    if is_created and (problem := name_error(text)):
        raise ValueError(problem)
    return text


def _check_url(text: str) -> str:
    if re.match(r"\w+://[^/]*@", text):
        raise ValueError("holds a login, which every run folder would record. Put it in ~/.netrc.")
    if not re.match(r"https?://\S+$", text):
        expected = "an address that starts with https:// or http://"
        raise ValueError(f"must be {expected}, not {format_value(text)}.")
    return text


def bytes_in(size: str) -> int:
    """The value of a `Size`."""
    return int(TypeAdapter(ByteSize).validate_python(size))


Count = Annotated[_AtLeastOne, _expects("a whole number of 1 or more")]
Natural = Annotated[_AtLeastZero, _expects("a whole number of 0 or more")]
Seed = Annotated[int, Field(ge=0, lt=2**63), _expects("a whole number from 0 to 2^63 - 1")]
Positive = Annotated[_Finite, Field(gt=0), _expects("a number above 0")]
NonNegative = Annotated[_Finite, Field(ge=0), _expects("a number of 0 or more")]
Fraction = Annotated[_Finite, Field(ge=0, lt=1), _expects("a number from 0 to below 1")]
Share = Annotated[_Finite, Field(ge=0, le=1), _expects("a number from 0 to 1")]
Flag = Annotated[bool, _expects("true or false", flag=True)]
AutoCount = Annotated[Literal["auto"] | _AtLeastOne, _expects("auto or a whole number of 1 or more")]
AutoNatural = Annotated[Literal["auto"] | _AtLeastZero, _expects("auto or a whole number of 0 or more")]
Flip = Annotated[Literal["alternate"] | bool, _expects("true, false or alternate", flag=True)]
AutoFlag = Annotated[Literal["auto"] | bool, _expects("auto, true or false", flag=True)]
# YAML may have read the name as a number, or as true.
ClassName = Annotated[str | int | bool, _expects("the name of a class", flag=True)]
ClassWeights = Annotated[
    Literal["balanced"] | list[NonNegative] | dict[ClassName, NonNegative],
    _expects("balanced, or weights of 0 or more, as in [1, 20] or {cancer: 20}"),
]
Folder = Annotated[str, AfterValidator(_check_path)]
Url = Annotated[str, AfterValidator(_check_url)]
# With a unit, as a bare 50 could mean bytes or gigabytes.
Size = Annotated[str, Field(pattern=r"(?i)^\d+(\.\d+)? ?([KMGT]i?)?B$"), _expects("a size such as 50GB")]
