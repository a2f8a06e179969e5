"""Picks a model's renderer and its tokenizer's class, the way vLLM and transformers do."""

from collections.abc import Collection, Mapping
from fnmatch import filter as matching
from importlib.metadata import distributions
from typing import Any

# vLLM renders the chats of architectures that start so with code of their own.
_WITHOUT_JINJA = ("DeepseekV32", "DeepseekV4", "ErgoFor", "Inkling", "KimiK3", "Qwen4Moe")
# By renderer: kvfold's extra for it, and the distribution that the extra installs. The module
# `openai_harmony` also comes in openai-harmony, which would download its vocabulary.
EXTRAS = {"harmony": ("harmony", "oss-harmony"), "mistral-common": ("mistral", "mistral-common")}
# For these model types `tokenizer_class` is not believed, and tokenizer.json is taken as it is.
TYPES_THAT_IGNORE_CLASS = frozenset(
    """
    EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe
    flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2
    gpt_bigcode gradium_phonon_tts granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat
    hyperclovax hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear kosmos-2
    llava llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 minimax_m2
    ministral ministral3 mistral mistral3 mistral_large4 mixtral modernbert modernbert-decoder molmo
    molmo2 nemo_speechlm nemotron nvfp4 nystromformer olmo2 olmo3 olmo_hybrid omniasr opencua
    openvla paddleocr_vl pegasus_x persimmon phi3 phi3_v phimoe pix2struct pixtral pocket_tts qwen2
    qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp siglip2 smolvlm stablelm step3_vl step3p7 step5
    step5_vl umt5 unlimited-ocr unlimited_ocr vipllava voxtral voxtral_realtime xlm-roberta-xl
    """.split()  # noqa: SIM905
)


def mistral_vocabulary(files: Collection[str]) -> str | None:
    """Return the file that mistral-common reads, if it tokenizes a model that has these files.

    A copy of such a model's tokenizer has no weights beside it, but no tokenizer.json either.
    """
    found = matching(files, "tekken.json") or matching(files, "tokenizer.model.v*")
    is_used = matching(files, "consolidated*.safetensors") or "tokenizer.json" not in files
    return max(found) if found and is_used else None


def has_library(renderer: str | None) -> bool:
    return renderer in EXTRAS and any(distributions(name=EXTRAS[renderer][1]))


def own_renderer(model: Mapping[str, Any]) -> str | None:
    """Return what renders the model's chats in place of a Jinja template, by its config.json."""
    if model.get("model_type") == "gpt_oss":
        return "harmony"
    names = map(str, model.get("architectures") or ())
    return next((f"its code for {name}" for name in names if name.startswith(_WITHOUT_JINJA)), None)
