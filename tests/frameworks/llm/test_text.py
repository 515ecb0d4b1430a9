import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from despina.runtime.backends.llm.stops import StopFinder
from despina.runtime.backends.llm.text import Detokenizer, TokenSpeller

SPECIAL = 256
seeded = settings(derandomize=True, max_examples=300, deadline=None)


def decode(tokens):
    """A token for each byte, and no space at the start, as from SentencePiece."""
    return bytes(token for token in tokens if token != SPECIAL).decode(errors="replace").removeprefix(" ")


def pieces_of(prompt, tokens):
    detokenizer = Detokenizer(decode, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@seeded
@given(st.text("a é€😀", min_size=1), st.text("a é€😀"), st.integers(0, 50), st.integers(0, 40))
def test_no_piece_splits_a_character_or_loses_a_space(prompt, answer, at, specials):
    tokens = [*answer[:at].encode(), *[SPECIAL] * specials, *answer[at:].encode()]
    assert "".join(pieces_of([*f"x{prompt}".encode()], tokens)) == answer


@seeded
@given(st.binary(max_size=60))
def test_bytes_that_are_no_text_come_out_as_decoding_them_all_would_give(data):
    assert "".join(pieces_of([ord("x")], data)) == data.decode(errors="replace")


@seeded
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), st.booleans())
def test_the_text_ends_at_the_first_stop_however_it_is_cut(pieces, stops, includes):
    text, finder, given = "".join(pieces), StopFinder(stops, includes), ""
    for piece in pieces:
        if not finder.found:
            given += finder.add(piece)
    ends = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    assert given + finder.flush() == text[: min(ends)[not includes] if ends else None]


@pytest.mark.parametrize(("piece", "given"), [("one EN", "one "), ("one ENT", "one ENT")])
def test_only_what_may_begin_a_stop_is_held_back(piece, given):
    assert StopFinder(["END"], False).add(piece) == given


@pytest.mark.parametrize("prompt", ["😀😀", "鬱鬱", "😀\n\n", "éééé"])
def test_a_prompt_that_ends_in_tokens_of_bytes_does_not_spoil_those_of_the_answer(prompt):
    def as_llama(tokens):
        return tokenizers.decoders.ByteFallback().decode([f"<0x{token:02X}>" for token in tokens])

    assert "".join(map(Detokenizer(as_llama, prompt.encode()).add, "\n😀".encode())) == "\n😀"


def test_a_tokens_own_text_keeps_its_leading_space():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁is": 1, "is": 2}, "is"))
    inner.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    assert [*map(TokenSpeller(tokenizer).spell, (1, 2))] == [(" is", b" is"), ("is", b"is")]
