"""Where a text can be cut so that its pieces, tokenized apart, give the ids of the whole.

A tokenizer first splits the raw text at its added tokens, and then normalizes, pre-tokenizes and
encodes each stretch between them alone. So a cut is safe just before an added token that is sure
to match there and looks at nothing on its left. The token stays with the text after it, which is
thus never the start of an input, where Metaspace may prepend a space.
"""

import re
import string
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

SHORTEST_PIECE = 48  # characters; a shorter one is not worth a look-up, and joins the next
WINDOW = 256  # characters that are searched at a time
# To a neighbour that strips spaces, or must be a whole word, these are as good as a text's end.
_NEUTRAL_STARTS = frozenset(string.punctuation) - {"_"}


class Seams(NamedTuple):
    pattern: re.Pattern[str]
    first: str  # the character that they all start with, or ""
    longest: int


def find_seams(
    added: Collection[Any], used_in: str, encode: Callable[[str, bool], list[int]]
) -> Seams | None:
    """The safe ones among the `AddedToken`s that occur in `used_in`."""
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
    if not safe:
        return None
    first = safe[0][0] if len({text[0] for text in safe}) == 1 else ""
    return Seams(re.compile("|".join(map(re.escape, safe))), first, max(map(len, safe)))


def split(text: str, seams: Seams | None) -> list[str]:
    """Appending to `text` changes only its last piece."""
    pieces, start, at = [], 0, SHORTEST_PIECE
    # `find` skips to a character many times faster than a pattern does.
    while seams and (at := text.find(seams.first, at)) >= 0:
        if seam := seams.pattern.search(text, at, at + WINDOW + seams.longest):
            pieces.append(text[start : seam.start()])
            start = seam.start()
        at = start + SHORTEST_PIECE if seam else at + WINDOW
    return [*pieces, text[start:]]
