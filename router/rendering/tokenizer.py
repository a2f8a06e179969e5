"""Loads a model's tokenizer and chat templates from its files, the way transformers 5 does."""

import json
import logging
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import huggingface_hub as hub  # it loads its parts at their first use, which takes a while
import tokenizers
from jinja2 import TemplateSyntaxError

from ...cext.wire.token_ids import pack_ids, pack_tensor
from . import families, split_points
from .errors import RenderError
from .specializing import Specializer
from .template import ChatTemplate

if TYPE_CHECKING:  # each is imported only when a model needs it
    from .harmony import Harmony
    from .mistral import Mistral

log = logging.getLogger(__name__)

Frame = tuple[list[int], list[int]]  # the special tokens that go before a text, and after it

# What takes about a millisecond to tokenize.
MAX_CHARS_ON_LOOP = 16_384 if hasattr(tokenizers.Tokenizer, "compile") else 1024
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_SIDE_FILES = (
    "tokenizer_config.json",
    "config.json",
    "special_tokens_map.json",
    "chat_template.json",
    *_TEMPLATE_FILES.values(),
)
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_LISTING_TIMEOUT_S = 10.0


class TokenizerError(Exception):
    """A tokenizer or chat template could not be loaded."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}; {fix}")
        self.cause = cause


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """A model's tokenizer and chat templates. It is immutable, so threads may share one."""

    _encode: Callable[..., Any]  # a text and `add_special_tokens`, to an `Encoding`
    templates: Mapping[str, ChatTemplate]  # by name: "default", and perhaps "tool_use"
    special_tokens: Mapping[str, str]  # variables of the templates, such as bos_token
    frame: Frame
    split: Callable[[str], list[str]]  # into segments whose ids, put together, are the whole's
    renderer: str | None = None  # what vLLM renders chats with, if not with a template
    library: "Harmony | Mistral | None" = None  # that renderer, if its extra is installed
    specializers: Mapping[ChatTemplate, Specializer] = field(default_factory=dict)

    @classmethod
    def load(cls, source: str, chat_template: Path | None = None) -> "Tokenizer":
        """Return the tokenizer of a folder, a tokenizer.json or a Hugging Face name. It blocks."""
        given = {"default": load_template(chat_template)} if chat_template else None
        try:
            # A given template means that the pods were told to use Hugging Face's files.
            if not given and (vocabulary := families.mistral_vocabulary(_file_names(source))):
                return _mistral(source, vocabulary)
            file = _locate(source)
            model = _optional_json(file.with_name("config.json"))
            config = _config(file.parent)
            named = {name: _text_of(token) for name, token in _named_tokens(config).items()}
            encoding, added = _encoder(_backend(file, config, model))

            def encode(text: str, special: bool) -> Any:
                return encoding(text, add_special_tokens=special).ids

            renderer = families.own_renderer(model)
            templates = given or ({} if renderer else _own_templates(file.parent, config))
            used = "\n".join([*named.values(), *(each.source for each in templates.values())])
            split = split_points.find_split_points(list(added), used, encode).split
            has_harmony = not given and families.has_library(renderer)
            library = _harmony(file.parent, config) if has_harmony else None
            specializers = {each: Specializer(each) for each in templates.values()}
            frame = _frame(encode)
            return cls(encoding, templates, named, frame, split, renderer, library, specializers)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in tokenizers' Rust code is no Exception
            raise TokenizerError(
                f"cannot load the tokenizer {source!r}: {_one_line(error)}",
                "set `tokenizer` to a folder that holds tokenizer.json, or to a Hugging Face name "
                "(with HF_TOKEN if the model is gated)",
            ) from error

    def token_ids(self, text: str) -> "array[int]":
        """Return the text's ids, with no special tokens. A list would double the cost."""
        encoding = self._encode(text, add_special_tokens=False)
        tensor = getattr(encoding, "ids_dlpack", None)  # from tokenizers 1.0
        ids = pack_tensor(tensor) if hasattr(tensor, "__dlpack__") else None
        return ids or pack_ids(encoding.ids)


def _harmony(folder: Path, config: dict[str, Any]) -> "Harmony":
    """Return the renderer. vLLM still asks the Jinja file whether system messages are merged."""
    from .harmony import Harmony

    unused = _own_templates(folder, config).values()
    return Harmony(not unused or any(template.wants_system_first for template in unused))


def _mistral(source: str, vocabulary: str) -> Tokenizer:
    if not families.has_library("mistral-common"):
        return Tokenizer(_left_to_mistral, {}, {}, ([], []), _whole, "mistral-common")
    from .mistral import Mistral

    file = local_file(source)
    path = file.with_name(vocabulary) if file else Path(hub.hf_hub_download(source, vocabulary))
    library = Mistral(path)
    frame = _frame(lambda text, special: library.encode(text, special).ids)
    return Tokenizer(library.encode, {}, {}, frame, _whole, "mistral-common", library)


def _whole(text: str) -> list[str]:
    return [text]


def _left_to_mistral(text: str, add_special_tokens: bool) -> NoReturn:
    raise RenderError("no_tokenizer", "vLLM tokenizes this model's text with mistral-common")


def _one_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def local_file(source: str) -> Path | None:
    """Return the path where its tokenizer.json should be, or None for a Hugging Face name."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / "tokenizer.json"
    is_local = path.exists() or source.startswith(("/", ".", "~")) or path.suffix == ".json"
    return path if is_local else None


def _file_names(source: str) -> list[str]:
    """Return the names of all the model's files. With the Hub out of reach, the cached ones."""
    if not (file := local_file(source)):
        try:
            found = hub.model_info(source, timeout=_LISTING_TIMEOUT_S).siblings or ()
            return [Path(each.rfilename).name for each in found]
        except Exception:  # if that matters, the download says what is wrong
            cached = hub.try_to_load_from_cache(source, "tekken.json")
            file = Path(cached) if isinstance(cached, str) else _locate(source)
    return [each.name for each in file.parent.glob("*")]


def _locate(source: str) -> Path:
    """Return the tokenizer.json of `source`, with the model's other small files beside it."""
    if file := local_file(source):
        return file
    from huggingface_hub import constants
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    file = Path(hub.hf_hub_download(source, "tokenizer.json"))
    for name in _SIDE_FILES:
        try:  # the cache names the folder after the commit, which keeps the files together
            hub.hf_hub_download(source, name, revision=file.parent.name)
        except LocalEntryNotFoundError:
            # With the Hub out of reach the cache must do, unless the download was cut short.
            if name == "tokenizer_config.json" and not constants.HF_HUB_OFFLINE:
                raise
            break
        except EntryNotFoundError:
            continue
    return file


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file.name} is not a JSON object ({error})") from error


def _optional_json(file: Path) -> dict[str, Any]:
    return _read_json(file) if file.exists() else {}


def _config(folder: Path) -> dict[str, Any]:
    config = _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # only this older layout consults the map
        config |= _optional_json(folder / "special_tokens_map.json")
    return config


def _text_of(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _named_tokens(config: dict[str, Any]) -> dict[str, Any]:
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {key: value for key, value in named.items() if value and isinstance(value, str | dict)}


def _backend(file: Path, config: dict[str, Any], model: dict[str, Any]) -> Any:
    """Return the library's tokenizer. Its post-processor overrules `add_bos_token` and the like."""
    spec = _read_json(file)
    spec.update(truncation=None, padding=None)
    if model.get("model_type") not in families.TYPES_THAT_IGNORE_CLASS:
        spec |= _steps_of_class(spec, config)
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))

    listed = config.get("added_tokens_decoder", {})
    added = [listed[number] for number in sorted(listed, key=int)]
    known = {_text_of(token) for token in spec.get("added_tokens", []) + added}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    unnamed = extra if isinstance(extra, list) else []
    for token in (*_named_tokens(config).values(), *unnamed):
        if _text_of(token) not in known:
            fields = token if isinstance(token, dict) else {"content": token}
            added.append(fields | {"special": True})
    backend.add_tokens(
        [tokenizers.AddedToken(**{k: t[k] for k in _TOKEN_FIELDS if k in t}) for t in added]
    )
    return backend


def _steps_of_class(spec: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return the steps that a class replaces: it keeps the vocabulary, but splits differently."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if name == "GPT2Tokenizer":
        step = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "trim_offsets": True}
    elif name == "LlamaTokenizer" and "ByteLevel" not in json.dumps(spec.get("pre_tokenizer")):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    else:
        return {}
    return {"normalizer": None, "pre_tokenizer": step}


def _encoder(backend: Any) -> tuple[Callable[..., Any], Iterable[Any]]:
    """Return a function from text to an `Encoding`, and the added tokens."""
    if hasattr(backend, "compile"):
        compiled = backend.compile()
        return compiled.encode, compiled.added_tokens.values()

    def encode(text: str, add_special_tokens: bool) -> Any:
        # Before tokenizers 1.0, only the batch calls release the GIL.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

    return encode, backend.get_added_tokens_decoder().values()


def _frame(encode: Callable[[str, bool], list[int]]) -> Frame:
    frame, bare, framed = encode("", True), encode("a", False), encode("a", True)
    for lead in range(len(frame), -1, -1):
        if frame[:lead] + bare + frame[lead:] == framed:
            return frame[:lead], frame[lead:]
    raise ValueError("its post-processor does more than put tokens around a text")


def load_template(file: Path) -> ChatTemplate:
    try:
        return ChatTemplate(file.read_text(encoding="utf-8"))
    except Exception as error:
        line = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
        raise TokenizerError(
            f"cannot load the chat template {str(file)!r}: {line}{_one_line(error)}",
            "set `chat_template` to the Jinja file that the pods use",
        ) from error


def _own_templates(folder: Path, config: dict[str, Any]) -> dict[str, ChatTemplate]:
    files = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    sources = (
        {name: file.read_text(encoding="utf-8") for name, file in files.items() if file.exists()}
        or config.get("chat_template")
        or {}
    )
    if isinstance(sources, str):
        sources = {"default": sources}
    elif isinstance(sources, list):
        sources = {entry["name"]: entry["template"] for entry in sources}
    # A multimodal processor's template, which vLLM prefers for requests without tools.
    if processor := _optional_json(folder / "chat_template.json").get("chat_template"):
        with_tools = sources.get("tool_use") or sources.get("default") or processor
        sources = {"default": processor, "tool_use": with_tools}
    try:
        return {name: ChatTemplate(sources[name]) for name in _TEMPLATE_FILES if name in sources}
    except TemplateSyntaxError as error:
        log.warning(
            "the chat template in %s is broken (line %d: %s), so pods are asked to render; "
            "set `chat_template` to the Jinja file that the pods use",
            folder,
            error.lineno,
            error.message,
        )
        return {}
