"""Identifies a LoRA adapter by its files. vLLM's block hashes cover only its name and path."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from vllm.lora.request import LoRARequest

from . import identity

log = logging.getLogger(__name__)

FILES = "adapter_*"  # all that vLLM reads; a trainer may keep writing others beside them


class Adapter(NamedTuple):
    number: int  # the engine's; a reload in place keeps it
    name: str
    path: str
    digest: bytes | None  # of its files; None if they cannot be read


def on_disk(request: LoRARequest, *, if_settled: bool = False) -> Adapter:
    """Return the adapter as its files are now, which may not be as a worker has loaded them."""
    digest = None
    try:
        folder = Path(request.lora_path).expanduser()
        if not (folder.is_absolute() or folder.exists()):
            folder = Path(snapshot_download(request.lora_path, local_files_only=True))
        files = identity.fingerprint(folder, FILES, if_settled=if_settled)
        facts = files, getattr(request, "is_3d_lora_weight", False)
        digest = hashlib.sha256(repr(facts).encode()).digest()
    except (OSError, ValueError) as error:
        log.debug("the adapter %r cannot be identified: %s", request.lora_name, error)
    return Adapter(request.lora_int_id, request.lora_name, request.lora_path, digest)
