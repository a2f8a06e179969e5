"""The engines' own routes for generating, read as the completions that they amount to."""

import json
from array import array
from collections.abc import Mapping
from typing import Any

from ..net.bodies import Body

VLLM, SGLANG = "/inference/v1/generate", "/generate"
IDS_IN = {VLLM: "token_ids", SGLANG: "input_ids"}
_SAME = ("stream", "priority", "cache_salt", "extra_key", "lora_path", "features")
# With these, the engine's prompt is not what the body spells out.
_MEDIA = ("content_parts", "image_data", "video_data", "audio_data", "input_embeds")


def model_in(fields: Mapping[str, Any]) -> object:
    """SGLang's `lora_path` overrules `model`."""
    return adapter if isinstance(adapter := fields.get("lora_path"), str) else fields.get("model")


def as_completion(body: Body, path: str) -> Body:
    """The body as a completion, for choosing a pod. The pod gets the body as it came."""
    fields, sampling = body.fields, body.fields.get("sampling_params")
    sampling = sampling if isinstance(sampling, dict) else {}
    found: dict[str, Any] = {name: fields[name] for name in _SAME if name in fields}
    found["max_tokens"] = sampling.get("max_tokens", sampling.get("max_new_tokens"))
    found["prompt_logprobs"], found["n"] = sampling.get("prompt_logprobs"), sampling.get("n")
    if (model := model_in(fields)) is not None:
        found["model"] = model
    if not any(fields.get(name) for name in _MEDIA):
        found["prompt"] = fields.get(IDS_IN[path]) or fields.get("text")
    # Only text may have to be tokenized by a pod.
    has_ids = isinstance(found.get("prompt"), array) or fields.get(IDS_IN[path])
    asked = {name: found[name] for name in ("model", "prompt") if name in found}
    return Body(body.raw if has_ids else json.dumps(asked).encode(), found)
