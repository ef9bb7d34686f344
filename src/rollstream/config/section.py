"""What all sections share: unknown keys are refused, and paths are relative to the config file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from rollstream.util.loading import suggest


def base_of(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("base", ".")).resolve()


def _anchor(path: Path, info: ValidationInfo) -> Path:
    return (base_of(info) / path.expanduser()).resolve()


LocalPath = Annotated[Path, AfterValidator(_anchor)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}: {suggest(str(key), cls.model_fields)}")
        return value


def explain(error: ValidationError, *within: str) -> str:
    """Each problem after its dotted place. `within` is the place of the section that was validated."""
    problems = []
    for problem in error.errors():
        place = ".".join(map(str, (*within, *problem["loc"])))
        message = "is missing" if problem["type"] == "missing" else problem["msg"].removeprefix("Value error, ")
        problems.append(f"{place}: {message}" if place else message)
    return "; ".join(problems)
