"""A fingerprint of a model's weights. Block hashes do not cover them."""

import hashlib
import os
from pathlib import Path

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
SAMPLES = 16_384  # over all files; reading them whole could take minutes
SAMPLE_BYTES = 256


def fingerprint(source: str) -> str:
    """Of a folder or file: its path, and evenly spaced samples. Of a name on a hub: that name."""
    path = Path(source)
    if not os.path.exists(path):  # noqa: PTH110 (a name may be no valid path)
        return source
    files = [path] if path.is_file() else [f for f in path.iterdir() if f.suffix in SUFFIXES]
    sizes = {file: file.stat().st_size for file in sorted(files) if file.is_file()}
    step = max(SAMPLE_BYTES, sum(sizes.values()) // SAMPLES)
    digest = hashlib.sha256()
    for file, size in sizes.items():
        digest.update(ascii((file.name, size)).encode())
        with file.open("rb", buffering=0) as opened:
            for offset in range(0, size, step):
                digest.update(os.pread(opened.fileno(), SAMPLE_BYTES, offset))
    return f"{path.resolve()}@{digest.hexdigest()}"
