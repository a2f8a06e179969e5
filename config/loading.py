"""Flags override KVFOLD_* variables, which override the YAML file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from .settings import Settings

_STRUCTURED = ("pods", "models", "medium_weights")  # their variables hold YAML or JSON


class ConfigError(ValueError):
    """The settings cannot be used. The message is one line that names the key and the cause."""


def load_settings(path: Path | None = None, **flags: object) -> Settings:
    """Merge the three sources. A flag that is None was not given."""
    given = {key: value for key, value in flags.items() if value is not None}
    from_file = _read_file(path) if path else {}
    try:
        return Settings.model_validate(from_file | _read_variables() | given)
    except ValidationError as error:
        raise ConfigError(describe_errors(error.errors())) from None


def describe_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """The first of pydantic's errors as one line, such as `pods.0.url: ...`."""
    first = next(iter(errors))
    place = ".".join(str(part) for part in first["loc"])
    message = str(first["msg"]).removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def _read_file(path: Path) -> dict[str, object]:
    try:
        content = _parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(content, dict | None):
        raise ConfigError(f"{path}: expected keys such as `pods:` at the top level")
    # `pods:` with every entry commented out reads as null.
    return {key: value for key, value in (content or {}).items() if value is not None}


def _read_variables() -> dict[str, object]:
    values: dict[str, object] = {}
    for key in Settings.model_fields:
        variable = f"KVFOLD_{key.upper()}"
        text = os.environ.get(variable, "").strip()
        if not text:
            continue
        if key == "pods" and not text.startswith(("[", "-")):
            values[key] = text.replace(",", " ").split()
        else:
            values[key] = _parse_yaml(text, variable) if key in _STRUCTURED else text
    return values


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently drop the earlier value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, source: str) -> object:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{source}: not YAML: {str(error).splitlines()[0]}") from None
