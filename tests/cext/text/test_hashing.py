from kvfold.cext.text.hashing import digest


def test_texts_differ_by_their_bounds_and_their_characters():
    # The last two have the same bytes in memory.
    lists = [[], ["ab"], ["a", "b"], ["b", "a"], ["ab", ""], ["\ud800"], ["aa"], ["\u6161"]]
    assert len({digest(texts, 8) for texts in lists}) == len(lists)


def test_equal_texts_agree_however_they_were_made():
    assert digest(["\U0001f600abc"[1:], None], 8) == digest(["abc", ""], 8)


def test_of_a_long_text_only_the_length_and_the_ends_count():
    assert digest(["a世-世d"], 2) == digest(["a世+世d"], 2)
    texts = ["a世-世d", "b世-世d", "a世-世e", "a世--世d", "a世世d"]
    assert len({digest([text], 2) for text in texts}) == len(texts)
