"""Where a text can be cut so that its pieces, tokenized apart, give the ids of the whole.

A tokenizer first splits the raw text at its added tokens, and then normalizes, pre-tokenizes and
encodes each stretch between them alone. So a cut is safe just before an added token that is sure
to match there and looks at nothing on its left. The token stays with the text after it, which is
thus never the start of an input, where Metaspace may prepend a space.
"""

import re
import string
from collections.abc import Callable, Collection, Iterator
from typing import Any

SHORTEST_PIECE = 48  # characters; a shorter one is not worth a look-up, and joins the next
# To a neighbour that strips spaces, or must be a whole word, these are as good as a text's end.
_NEUTRAL_STARTS = frozenset(string.punctuation) - {"_"}


def find_seams(
    added: Collection[Any], used_in: str, encode: Callable[[str, bool], list[int]]
) -> re.Pattern[str] | None:
    """Matches the safe ones among the `AddedToken`s that occur in `used_in`."""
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
    return re.compile("|".join(map(re.escape, safe))) if safe else None


def split(text: str, seams: re.Pattern[str] | None) -> Iterator[str]:
    """Appending to `text` changes only its last piece."""
    start = 0
    while seams and (seam := seams.search(text, start + SHORTEST_PIECE)):
        yield text[start : seam.start()]
        start = seam.start()
    yield text[start:]
