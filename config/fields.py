"""The kinds of value that settings have, and the base of every group of keys."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)

from . import addresses

MAX_WORKERS = 256

Name = Annotated[str, Field(min_length=1)]
Tokens = Annotated[int, Field(ge=1, lt=2**31)]
Weight = Annotated[float, Field(ge=0, le=1)]
Endpoint = Annotated[str, AfterValidator(addresses.zmq_endpoint)]
Bindable = Annotated[str, AfterValidator(addresses.bindable)]
Url = Annotated[str, AfterValidator(addresses.pod_url)]
Port = Annotated[int, Field(ge=0, le=addresses.MAX_PORT)]
Seconds = Annotated[float, Field(ge=0, le=86_400)]
Key = Annotated[str, Field(pattern=r"^[ -~]+$")]  # fit for a header
Secret = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]  # as a header is
ONE_OR_MORE = BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v)


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` may be a typo of, or None."""
    spellings = {each.lower(): each for each in known}
    near = difflib.get_close_matches(word.lower(), spellings, n=1)
    return spellings[near[0]] if near else None


def _check_size(size: object) -> object:
    """Return a size for pydantic, which would ignore text after the unit and refuse 8Gi."""
    if not isinstance(size, str):
        return size
    if not re.fullmatch(r"\s*[\d.]+\s*[a-zA-Z]*\s*", size):
        raise ValueError(f"{size!r} is not a size, such as 500MB or 8GiB")
    return size + "B" * size.endswith("i")


def _check_home(path: str) -> str:
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"{path!r} starts with the home of an unknown user") from None
    return path


def _check_workers(count: object) -> object:
    if (text := str(count).strip().lower()) == "auto":
        return text
    if not (re.fullmatch("[0-9]{1,3}", text) and 1 <= int(text) <= MAX_WORKERS):
        raise ValueError(f"{count!r} is neither `auto` nor a number from 1 to {MAX_WORKERS}")
    return int(text)


Workers = Annotated[int | Literal["auto"], BeforeValidator(_check_workers)]
Size = Annotated[ByteSize, Field(ge=1), BeforeValidator(_check_size)]
Source = Annotated[Name, AfterValidator(_check_home)]
File = Annotated[Path, AfterValidator(lambda path: Path(_check_home(str(path))).expanduser())]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        """Refuse unknown keys. Drop a key with no value, so that it keeps its default."""
        if not isinstance(data, dict | None):
            return data
        for key in data or ():
            if key not in cls.model_fields:
                near = nearest(str(key), cls.model_fields)
                known = ", ".join(cls.model_fields)
                hint = f"did you mean {near!r}?" if near else f"the keys are {known}"
                raise ValueError(f"unknown key {key!r}; {hint}")
        return {key: value for key, value in (data or {}).items() if value is not None}
