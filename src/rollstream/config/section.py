"""The base class of config sections, with the handling of paths and validation errors that they share."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from rollstream.util.loading import suggest


def base_of(info: ValidationInfo) -> Path:
    """Return the folder that the paths of the config being validated are relative to."""
    return Path((info.context or {}).get("base", ".")).resolve()


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return (base_of(info) / path.expanduser()).resolve()


LocalPath = Annotated[Path, AfterValidator(_resolve_path)]
"""A path that is resolved relative to the config file."""


class Section(BaseModel):
    """A section of the config. An unknown key is refused, with a suggestion of what was meant."""

    model_config = ConfigDict(
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}: {suggest(str(key), cls.model_fields)}")
        return value


def explain(error: ValidationError, *within: str) -> str:
    """Describe each validation problem after its dotted key. `within` is the key of the section that was validated."""
    problems = []
    for problem in error.errors():
        location = ".".join(map(str, (*within, *problem["loc"])))
        message = "is missing" if problem["type"] == "missing" else problem["msg"].removeprefix("Value error, ")
        problems.append(f"{location}: {message}" if location else message)
    return "; ".join(problems)
