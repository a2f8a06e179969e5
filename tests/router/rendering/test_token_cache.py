import random
import tracemalloc
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvfold.cext.text.token_cache import TokenCache
from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.rendering import split_points
from kvfold.router.rendering.errors import RenderError
from kvfold.router.rendering.prompt import render
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.router.rendering.tiny_model import encode

from .tiny_model import SPECIAL, framing, load_model

LETTERS = "ab<>/s|[]_1\n"
PAIRS = ["aa", "ab", "<a", "a<", "><", ">a"]
BYTE_LEVEL = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
METASPACE = {"type": "Metaspace", "replacement": "▁"}
SCHEMES = ("first", "always", "never")
SPACES_MARKED = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
BERT = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
# Added tokens that overlap, hold one another, or start with a letter or a space.
ADDED = ["<a>", "<a>b", "<b>", "[a]", "]<", "<|", "|a|", "a|", "ab", " <", "[b]", "b[b]", "_<"]


def bpe(space):
    pairs = [*PAIRS, f"{space}a", space * 2, f"{space}<"]
    words = [*SPECIAL, *LETTERS, space, "Ċ", *pairs]
    vocab = {word: i for i, word in enumerate(words)}
    return words, {
        "type": "BPE",
        "unk_token": "<unk>",
        "vocab": vocab,
        "merges": [*map(list, pairs)],
    }


def byte_level_bpe(rng):
    splitter = BYTE_LEVEL | {"add_prefix_space": rng.random() < 0.5}
    return *bpe("Ġ"), rng.choice([None, {"type": "NFC"}]), splitter


def sentencepiece_bpe(rng):
    if rng.random() < 0.3:
        return *bpe("▁"), {"type": "Sequence", "normalizers": SPACES_MARKED}, None
    return *bpe("▁"), None, METASPACE | {"prepend_scheme": rng.choice(SCHEMES), "split": False}


def unigram(rng):
    words = [*SPECIAL, *LETTERS, "▁", "▁a", "▁<", *PAIRS]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[word, -1 - rng.random()] for word in words]}
    strip = {"type": "Strip", "strip_left": rng.random() < 0.5, "strip_right": True}
    splitter = METASPACE | {"prepend_scheme": rng.choice(SCHEMES), "split": True}
    return words, model, rng.choice([None, strip, {"type": "NFKC"}]), splitter


def wordpiece(rng):
    words = [*SPECIAL, *LETTERS, "aa", "##a", "##b", "##s", "##1"]
    model = {
        "type": "WordPiece",
        "unk_token": "<unk>",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {word: i for i, word in enumerate(words)},
    }
    return words, model, {"type": "BertNormalizer", **BERT}, {"type": "BertPreTokenizer"}


def random_tokenizer(folder, family, rng):
    words, model, normalizer, splitter = family(rng)
    texts = [*SPECIAL, *rng.sample(ADDED, 4)]
    ids = [*words, *(text for text in texts if text not in words)]
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    added = [
        {"id": ids.index(text), "content": text, "special": rng.random() < 0.7}
        | {flag: rng.random() < 0.2 for flag in flags}
        for text in texts
    ]
    return texts, load_model(
        folder,
        {"chat_template.jinja": "".join(texts)},
        model=model,
        added_tokens=added,
        normalizer=normalizer,
        pre_tokenizer=splitter,
        post_processor=rng.choice([None, framing("<s>", "A"), framing("<s>", "A", "</s>")]),
    )


@pytest.mark.parametrize("family", [byte_level_bpe, sentencepiece_bpe, unigram, wordpiece])
def test_cached_tokenizing_equals_tokenizing_from_scratch(tmp_path, monkeypatch, family):
    monkeypatch.setattr(split_points, "MIN_SEGMENT_CHARS", 1)
    rng, cache, cuts = random.Random(4), TokenCache(), 0
    for _ in range(60):
        added, tokenizer = random_tokenizer(tmp_path, family, rng)
        bits = [*added, *added, *LETTERS, *"    Aé\u0338"]
        for _ in range(10):
            text = "a"
            for _ in range(8):
                text += "".join(rng.choices(bits, k=rng.randrange(6)))
                special = rng.random() < 0.5
                body = {"prompt": text, "add_special_tokens": special}
                (ids,) = render(body, "completions", tokenizer, cache)
                assert list(ids) == encode(tokenizer, text, add_special_tokens=special), text
            cuts += len(list(tokenizer.split(text))) - 1
    assert cuts > 500
    assert cache.describe()["reused_tokens"] > 10_000


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(str(write_tokenizer(tmp_path_factory.mktemp("model"))))


def new_tokens(cache, tokenizer, *texts, salt=None):
    before = cache.describe()["new_tokens"]
    messages = [{"role": "user", "content": text} for text in texts]
    render({"messages": messages, "cache_salt": salt}, "chat", tokenizer, cache)
    return cache.describe()["new_tokens"] - before


def test_a_turn_costs_only_its_new_text_and_a_shared_start_is_reused(tokenizer):
    cache, system, turn = TokenCache(), " river" * 5000, " stone" * 500
    assert new_tokens(cache, tokenizer, system, turn) > 5500
    assert 100 < new_tokens(cache, tokenizer, system, turn, " snow" * 100) < 130
    assert 100 < new_tokens(cache, tokenizer, system, " rain" * 100) < 130


def test_a_piece_is_not_shared_between_salts(tokenizer):
    cache = TokenCache()
    costs = [new_tokens(cache, tokenizer, "secret", salt=s) for s in ("x", "y", None, "x")]
    assert costs[0] == costs[1] == costs[2] > costs[3] == 0


@pytest.mark.parametrize("prompt", ["text", [[1], [2]]])
def test_a_salt_that_would_make_each_segment_or_prompt_slow_is_not_rendered(tokenizer, prompt):
    assert render({"prompt": prompt, "cache_salt": "s" * 1024}, "completions", tokenizer)
    with pytest.raises(RenderError, match="cache_salt") as caught:
        render({"prompt": prompt, "cache_salt": "s" * 1025}, "completions", tokenizer)
    assert caught.value.reason == "too_large"


def test_the_cache_stays_within_its_bytes_and_keeps_what_is_in_use(tokenizer):
    cache = TokenCache(200_000)
    cache.encode(tokenizer, "in use", None)
    tracemalloc.start()
    for number in range(3000):
        cache.encode(tokenizer, f"{number} 世界" * (number % 20), f"salt {number}")
        cache.encode(tokenizer, "in use", None)
    cache.encode(tokenizer, "too long to keep" * 2000, None)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 150_000 < held < 220_000
    assert cache.describe()["reused_tokens"] == 3000 * len("in use")


def test_threads_share_a_cache_that_is_evicting(tokenizer):
    cache, rng = TokenCache(20_000), random.Random(1)
    turns = [f"<|im_start|>{number} " + "é" * 50 for number in range(60)]
    texts = ["".join(rng.choices(turns, k=5)) for _ in range(1000)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda text: list(cache.encode(tokenizer, text, None)), texts))
    assert found == [encode(tokenizer, text, add_special_tokens=False) for text in texts]
    assert 0 < cache.describe()["bytes"] <= 20_000


def test_segments_that_differ_in_one_place_are_told_apart():
    class Characters:
        def split(self, text):
            return [text]

        def token_ids(self, text):
            return array("I", map(ord, text))

    cache, tokenizer = TokenCache(), Characters()
    texts = ["\0" * length for length in range(40)] + ["aa", "\u6161"]
    texts += ["世" * at + "界" + "世" * (1100 - at) for at in range(1101)]
    for text in texts * 2:
        assert cache.encode(tokenizer, text, None) == tokenizer.token_ids(text)
    assert cache.describe()["reused_tokens"] == cache.describe()["new_tokens"]
