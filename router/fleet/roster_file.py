"""The state folder's file of posted pods and cordons. docs/snapshots.md has its format."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ...config import ConfigError, PodConfig
from ...config.loading import describe_errors

NAME = "pods.json"


class Saved(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    pods: list[PodConfig]
    cordoned: list[str]


def read(file: Path) -> Saved:
    """Raises `ConfigError`. Unlike the index, what the file holds cannot be learned again."""
    try:
        return Saved.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return Saved(pods=[], cordoned=[])
    except OSError as error:
        raise ConfigError(f"state_dir: cannot read {file}: {error.strerror}") from None
    except ValidationError as error:
        raise ConfigError(
            f"state_dir: {file} is damaged or of a later version "
            f"({describe_errors(error.errors())}); repair it, or remove it to start without "
            "the posted pods and the cordons"
        ) from None


def write(file: Path, saved: Saved) -> None:
    """Replace the file, so that after any crash it is the old or the new. It may hold keys."""
    unfinished = file.with_suffix(".unfinished")
    unfinished.unlink(missing_ok=True)
    with open(unfinished, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as new:
        new.write(saved.model_dump_json(indent=2, exclude_none=True).encode())
        new.flush()
        os.fsync(new.fileno())
    unfinished.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
