"""Loads the settings. Flags override KVFOLD_* variables, which override the YAML file."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from .fields import nearest
from .settings import Settings

log = logging.getLogger(__name__)

_STRUCTURED = ("pods", "models", "medium_weights", "tenants", "aliases")  # in YAML or JSON
# What Kubernetes sets for a Service named kvfold, or kvfold-picker and the like.
_KUBERNETES = re.compile(r"KVFOLD_(\w+_)?(SERVICE_|PORT_|PORT=tcp://)")


class ConfigError(ValueError):
    """The settings cannot be used. The message is one line that names the key and the cause."""


def load_settings(path: str | Path | None = None, **flags: object) -> Settings:
    """Return the settings merged from the three sources. A flag that is None was not given."""
    given = {key: value for key, value in flags.items() if value is not None}
    from_file, variables = _read_file(Path(path)) if path else {}, _read_variables()
    try:
        return Settings.model_validate(from_file | variables | given)
    except ValidationError as error:
        key = next(iter(error.errors()[0]["loc"]), "")
        source = f"KVFOLD_{key}: ".upper() if key in variables.keys() - given.keys() else ""
        raise ConfigError(source + describe_errors(error.errors())) from None


def describe_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Return the first of pydantic's errors as one line, such as `pods.0.url: ...`."""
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
    return content or {}


def _read_variables() -> dict[str, object]:
    values: dict[str, object] = {}
    keys = {f"KVFOLD_{key.upper()}": key for key in Settings.model_fields}
    for variable, text in os.environ.items():
        key, text = keys.get(variable), text.strip()
        if (
            not variable.startswith("KVFOLD_")
            or not text
            or _KUBERNETES.match(f"{variable}={text}")
        ):
            continue
        if key is None:
            if variable == "KVFOLD_CONFIG":
                log.warning("KVFOLD_CONFIG is not a setting; name the file with --config")
            elif near := nearest(variable.removeprefix("KVFOLD_"), Settings.model_fields):
                log.warning("%s is not a setting; did you mean KVFOLD_%s?", variable, near.upper())
            continue
        if key == "pods" and not text.startswith(("[", "-")):
            values[key] = text.replace(",", " ").split()
        else:
            values[key] = _parse_yaml(text, variable) if key in _STRUCTURED else text
    return values


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, and keeps each scalar as it was typed.

    YAML's own rules would turn a key of 0123456 into 42798, and a model named 3.10 into 3.1.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)


for _kind in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def _parse_yaml(text: str | bytes, source: str) -> object:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or ""
        if re.search("undefined (alias|tag)|for the tag", problem):  # which may quote a key
            problem = "a value that starts with * or ! needs quotes"
        raise ConfigError(f"{source}{line}: {problem}") from None
    except Exception as error:  # PyYAML lets all sorts escape, given an explicit tag
        cause = " ".join(str(error).split())
        raise ConfigError(f"{source}: not YAML: {cause}") from None
