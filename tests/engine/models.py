"""Writes the model folders that stand-in pods serve. `setup` runs it with vLLM's own Python.

A stand-in reads no weights. The harmony and Mistral models have their makers' real vocabularies,
which ship in vLLM's dependencies, and only as much configuration as makes vLLM pick their renderer.
"""

import base64
import json
import shutil
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from huggingface_hub import snapshot_download
from openai_harmony import load_harmony_encoding
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

FROM_THE_HUB = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
HARMONY_WORDS, HARMONY_TOKENS = 199_998, 201_088  # the special tokens come after the words
# The real repositories have a Jinja file too, which vLLM does not use.
UNUSED_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def write_config(folder, architecture, model_type, vocab_size):
    folder.mkdir(exist_ok=True)
    config = {"architectures": [architecture], "model_type": model_type, "vocab_size": vocab_size}
    (folder / "config.json").write_text(json.dumps(config | SIZES))
    (folder / "chat_template.jinja").write_text(UNUSED_TEMPLATE)


def write_harmony(folder):
    spell = load_harmony_encoding("HarmonyGptOss")._inner.decode_bytes
    words = [bytes(spell([rank])) for rank in range(HARMONY_TOKENS)]
    special = [word.decode() for word in words[HARMONY_WORDS:]]
    with tempfile.NamedTemporaryFile() as ranks:
        for rank, word in enumerate(words[:HARMONY_WORDS]):
            ranks.write(b"%s %d\n" % (base64.b64encode(word), rank))
        ranks.flush()
        backend = TikTokenConverter(ranks.name, extra_special_tokens=special).converted()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|return|>").save_pretrained(
        folder
    )
    write_config(folder, "GptOssForCausalLM", "gpt_oss", HARMONY_TOKENS)


def write_mistral(folder, other_tokenizer):
    """As in Mistral's repositories, files in Hugging Face's format lie beside its own."""
    write_config(folder, "MistralForCausalLM", "mistral", 131_072)
    shutil.copy(files("mistral_common") / "data/tekken_240718.json", folder / "tekken.json")
    shutil.copy(other_tokenizer, folder)
    (folder / "consolidated.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")


def main(engine):
    for folder, name in FROM_THE_HUB.items():
        snapshot_download(name, local_dir=engine / folder, allow_patterns=["*.json", "*.txt"])
    write_harmony(engine / "harmony")
    write_mistral(engine / "mistral", engine / "model/tokenizer.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
