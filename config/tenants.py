"""The settings of tenants and of model aliases. docs/tenants.md describes them."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from .fields import ONE_OR_MORE, Name, Section

MAX_KEY_FILE_BYTES = 1 << 20
MAX_NAME = 100
_KEY = re.compile(r"[!-~]+")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_KEY_FORMS = "a key is text, sha256:HEX or file:PATH"


def key_hash(key: bytes) -> str:
    """Return the form in which the settings keep a key."""
    return "sha256:" + hashlib.sha256(key).hexdigest()


def _hashes(entry: object) -> list[str]:
    """Return the hash of each key that an entry of `keys` stands for. No error quotes a key."""
    if isinstance(entry, dict) and len(entry) == 1:  # YAML's reading of `file: PATH`
        ((form, value),) = entry.items()
        entry = f"{form}:{value}" if str(form).lower() in ("file", "sha256") and value else None
    if not isinstance(entry, str):
        raise ValueError(_KEY_FORMS)
    form, _, path = entry.strip().partition(":")
    return _hashes_in(path.strip()) if form.lower() == "file" else [_hash(entry.strip())]


def _hash(key: str) -> str:
    form, _, digest = key.lower().partition(":")
    if form in ("sha256", "sha-256"):
        if not re.fullmatch(r"[0-9a-f]{64}", digest := digest.strip()):
            raise ValueError("`sha256:` must be followed by 64 hexadecimal digits and nothing else")
        if (hashed := f"sha256:{digest}") == key_hash(b""):
            raise ValueError("that is the SHA-256 of an empty key")
        return hashed
    if not _KEY.fullmatch(key):
        raise ValueError("a key must be ASCII text with no space in it")
    return key_hash(key.encode())


def _hashes_in(path: str) -> list[str]:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_KEY_FILE_BYTES + 1)
    except (OSError, RuntimeError) as error:  # the second says that there is no such home
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if len(text) > MAX_KEY_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_KEY_FILE_BYTES} bytes")
    hashes = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            hashes += [_hash(line)] if line and not line.startswith("#") else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not text.strip():  # as when it is half written; one with only comments revokes its keys
        raise ValueError(f"{path} is empty; it needs one key on each line")
    return hashes


def _check_name(name: str) -> str:
    if not (name.isprintable() and 0 < len(name) <= MAX_NAME and name == name.strip()):
        raise ValueError(f"a tenant's name has 1 to {MAX_NAME} printable characters")
    return name


def _check_header(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a header's name, such as x-tenant")
    return name.lower()


def _check_split(split: dict[str, float]) -> dict[str, float]:
    if not any(split.values()):
        raise ValueError("it needs a model whose weight is over 0")
    return split


def _as_split(alias: object) -> object:
    if not isinstance(alias, str | dict):
        raise ValueError("an alias is a model's name, or weights such as {old: 9, new: 1}")
    return {alias: 1} if isinstance(alias, str) else alias


TenantName = Annotated[str, AfterValidator(_check_name)]
HeaderName = Annotated[str, AfterValidator(_check_header)]
Alias = Annotated[
    dict[Name, Annotated[float, Field(ge=0, le=1e9)]],
    BeforeValidator(_as_split),
    AfterValidator(_check_split),
]


class TenantConfig(Section):
    """One team. Once it is validated, `keys` has only hashes."""

    keys: list[str] = Field(default=[], repr=False)
    weight: Annotated[float, Field(ge=0.001, le=1e6)] = 1.0
    max_in_flight: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    tokens_per_minute: Annotated[int, Field(ge=1, le=10**13)] | None = None
    models: Annotated[list[Name], ONE_OR_MORE] | None = None
    min_priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    cache_group: Name | None = None
    allow_unsalted: bool = False

    @field_validator("keys", mode="before")
    @classmethod
    def _hash_keys(cls, keys: object) -> list[str]:
        entries = keys if isinstance(keys, list) else [keys]
        return [hashed for entry in entries for hashed in _hashes(entry)]


def check_tenants(tenants: Mapping[str, TenantConfig], header: str | None) -> None:
    if header and not tenants:
        raise ValueError("`tenant_header` needs `tenants`, which lists the names that it may give")
    owners: dict[str, str] = {}
    for name, tenant in tenants.items():
        if not header and "keys" not in tenant.model_fields_set:
            raise ValueError(f"tenant {name!r} needs `keys`, unless `tenant_header` names it")
        for key in tenant.keys:
            if owners.setdefault(key, name) != name:
                raise ValueError(f"tenants {owners[key]!r} and {name!r} have the same key")


def check_aliases(aliases: Mapping[str, Mapping[str, float]]) -> None:
    """An alias may have the name of one of its own models, but does not lead to another alias."""
    for alias, split in aliases.items():
        for model in split:
            if model in aliases and model not in aliases[model]:
                raise ValueError(f"alias {alias!r} names the alias {model!r}; name a model")
