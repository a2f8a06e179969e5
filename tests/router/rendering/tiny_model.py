"""A tokenizer with one token a character, so that ids can be read back as text."""

import json
import string
from pathlib import Path
from typing import Any

from kvfold.router.rendering.tokenizer import Tokenizer

SPECIAL = ["<unk>", "<s>", "</s>"]
WORDS = [*SPECIAL, *string.printable, *"é▁Ġ", "ĠĠ"]


def write_model(folder: Path, files: dict[str, Any] | None = None, **spec: Any) -> str:
    """Write tokenizer.json, with `spec` replacing its sections, and `files` beside it."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    vocab = {word: i for i, word in enumerate(WORDS)}
    if "ByteLevel" in json.dumps(spec):
        del vocab[" "]  # there "Ġ" is the space; given both, tokenizers 1.0 picks one at random
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": word, "special": True, **flags} for i, word in enumerate(SPECIAL)
        ],
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": vocab,
            "merges": ["Ġ Ġ"],
        },
    }
    for name, content in {"tokenizer.json": tokenizer | spec, **(files or {})}.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return str(folder)


def load_model(folder: Path, files: dict[str, Any] | None = None, **spec: Any) -> Tokenizer:
    return Tokenizer.load(write_model(folder, files, **spec))


def framing(*pieces: str) -> dict[str, Any]:
    """A post-processor that puts special tokens around the text, which is "A"."""
    single = [
        {"SpecialToken" if piece in SPECIAL else "Sequence": {"id": piece, "type_id": 0}}
        for piece in pieces
    ]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {w: {"id": w, "ids": [i], "tokens": [w]} for i, w in enumerate(SPECIAL)},
    }


def spell(ids: list[int]) -> str:
    return "".join(WORDS[i] for i in ids)


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    """The ids that the library itself gives the whole text."""
    return list(tokenizer._encode(text, add_special_tokens=add_special_tokens).ids)
