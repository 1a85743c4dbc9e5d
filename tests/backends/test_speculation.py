from misstep.backends.ngram_speculation import MAX_GUESSES, NgramSpeculator


def test_a_text_that_repeats_itself_is_drafted_from_its_own_past_before_a_shorter_match_elsewhere():
    speculator, call = NgramSpeculator(), list(range(100, 160))
    assert speculator.guess([*call, 7, *call[:30]], 0.25) == call[30 : 30 + MAX_GUESSES]
    speculator.read([*call[28:30], 5, 6], 1)
    assert speculator.guess([*call, 7, *call[:30]], 0.25)[:3] == call[30:33]
    assert speculator.guess(call[:30], 0.25) == [5, 6]


def test_nothing_is_drafted_from_a_text_with_no_repeat():
    assert NgramSpeculator().guess(list(range(100)), 0.25) == []
