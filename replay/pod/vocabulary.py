"""A tiny tokenizer in Hugging Face's format, so that simulated pods need no download.

Each of WORDS, with the space before it, is one token; any other text is one token a byte.
"""

import json
from pathlib import Path

_WORDS = """
    amber anchor apple autumn bridge candle canyon cedar cloud copper coral desert ember falcon
    field forest garden glacier granite harbor hill island lantern leaf maple meadow mirror moon
    ocean orchard pebble pine prairie rain river saddle shadow silver snow spring star stone
    summer thunder timber valley willow winter
"""
WORDS = tuple(f" {word}" for word in _WORDS.split())
START, END = "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_tokenizer(folder: Path) -> Path:
    """Write the tokenizer and its chat template into `folder`, and return that."""
    letters = _byte_letters()
    words = ["".join(letters[byte] for byte in word.encode()) for word in WORDS]
    ids = {token: i for i, token in enumerate([*letters, *words, START, END])}
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **flags} for token in (START, END)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        # With ignore_merges, a word that is in the vocabulary is taken whole.
        "model": {"type": "BPE", "vocab": ids, "merges": [], "ignore_merges": True},
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "chat_template": CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def _byte_letters() -> list[str]:
    """How byte-level vocabularies spell each byte: as itself if visible, else from U+0100 up."""
    spare = map(chr, range(256, 512))
    return [c if c.isprintable() and c != " " else next(spare) for c in map(chr, range(256))]
