"""Reading a user's TOML file into settings, with errors that name the key."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from oodbench.util.errors import UserError, suggest

MAX_BYTES = 1_000_000

S = TypeVar("S", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError("there is no such file.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"this file may have up to {MAX_BYTES:,} bytes.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"this is not valid TOML in UTF-8: {error}") from None


def validate(cls: type[S], table: dict[str, Any]) -> S:
    try:
        return cls.model_validate(table, strict=True)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise UserError(_explain(cls, dict(first))) from None


def reason(error: ValidationError) -> str:
    """Return what pydantic expected, as one phrase."""
    messages = dict.fromkeys(_phrase(e["msg"]) for e in error.errors())
    return ", or ".join(messages).replace(", or it should be", ", or")


def _explain(cls: type[BaseModel], error: dict[str, Any]) -> str:
    location = error["loc"]
    key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")
    if error["type"] == "extra_forbidden":
        for part in location[:-1]:
            annotation: Any = cls.model_fields[part].annotation
            cls = (get_args(annotation) or (annotation,))[0]
        return f"{key} is not a valid key. {suggest(location[-1], cls.model_fields)}"
    if error["type"] == "missing":
        return f"{key} is required."
    if error["type"] == "list_type" and isinstance(error["input"], dict):
        return f"{key} is a list, so write [[{key}]] above each entry."
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return f"{key or 'this file'}: {_phrase(error['msg'])}."
    hint = ""
    if error["type"] == "literal_error":
        hint = " " + suggest(str(error["input"]), error["ctx"]["expected"].split("'")[1::2])
    return f"{key} cannot be {error['input']!r}: {_phrase(error['msg'])}.{hint}"


def _phrase(message: str) -> str:
    return message.removeprefix("Value error, ").replace("Input should", "it should")
