"""Finds where a text can be split so that its segments, tokenized apart, give the same ids.

A tokenizer first splits the raw text at its added tokens, and then normalizes, pre-tokenizes and
encodes each stretch between them alone. So a split is safe just before an added token that is sure
to match there and looks at nothing on its left. The token stays with the text after it, which is
thus never the start of an input, where Metaspace may prepend a space.
"""

import string
from collections.abc import Callable, Collection
from typing import Any

from ...cext.text.splitter import Splitter

MIN_SEGMENT_CHARS = 48  # characters; a shorter one is not worth a look-up, and joins the next
# To a neighbour that strips spaces, or must be a whole word, these are as good as a text's end.
_NEUTRAL_STARTS = frozenset(string.punctuation) - {"_"}


def find_split_points(
    added: Collection[Any], used_in: str, encode: Callable[[str, bool], list[int]]
) -> Splitter:
    """Return what splits before those `AddedToken`s in `used_in` where that is safe."""
    texts = {token.content for token in added}
    tails = {text[start:] for text in texts for start in range(1, len(text))}

    def is_safe(token: Any) -> bool:
        text = token.content
        return (
            not (token.normalized or token.lstrip or token.single_word)
            and text[:1] in _NEUTRAL_STARTS
            and not any(text in other for other in texts if other != text)
            and not any(text[:end] in tails for end in range(1, len(text)))
            # In case this tokenizer is not built as described above.
            and encode(f"a {text} a", False) == encode("a ", False) + encode(f"{text} a", False)
        )

    safe = [token.content for token in added if token.content in used_in and is_safe(token)]
    return Splitter(safe, MIN_SEGMENT_CHARS)
