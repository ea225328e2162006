import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.text.detokenize import TextStream
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import BOS, END_OF_TURN, EOS, SPECIAL_TOKENS, TOKENIZER_SIZE
from tests.conftest import SMOLLM, examples

TEXTS = st.lists(st.sampled_from([" the", " water", " ", "  ", "a", "\n", "é", " €", "日本", "🙂", "\ufffd"])).map(
    "".join
)


def byte_tokens(data):
    return [len(SPECIAL_TOKENS) + byte for byte in data]


# Mostly pieces of characters; also words, special tokens and an id that the tokenizer lacks.
TOKENS = st.one_of(
    st.sampled_from(byte_tokens("€🙂日\ufffd \n".encode())), st.integers(259, 264), st.integers(0, TOKENIZER_SIZE)
)


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def pieces(tokenizer, tokens, prompt=(BOS,), **options):
    stream = TextStream(tokenizer, prompt, **options)
    return [*map(stream.push, tokens), stream.flush()], stream.stopped_by


@examples(200)
@given(text=TEXTS, data=st.data())
def test_the_output_continues_the_prompt_wherever_it_is_cut(tokenizer, text, data):
    tokens = tokenizer.encode(text)
    cut = data.draw(st.integers(1, len(tokens)))
    output = "".join(pieces(tokenizer, tokens[cut:], tokens[:cut])[0])
    shown = tokenizer.decode(tokens[:cut])
    # A character that the prompt leaves unfinished comes out whole. U+FFFD cannot be told from its own pieces.
    if "\ufffd" not in text:
        assert shown.removesuffix("\ufffd") + output == text
    assert text.endswith(output)


@examples(300)
@given(tokens=st.lists(TOKENS, max_size=24), skip=st.booleans())
def test_any_tokens_join_to_the_unstreamed_text(tokenizer, tokens, skip):
    streamed, _ = pieces(tokenizer, tokens, (), skip_special_tokens=skip)
    assert "".join(streamed) == spelt(tokenizer, tokens, skip) == tokenizer.decode(tokens, skip_special_tokens=skip)


def spelt(tokenizer, tokens, skip):
    """The text by another route: the library's for a byte-level tokenizer, the tokens' own bytes for the other."""
    backend = tokenizer.vocabulary.backend
    if backend.token_to_id("<0x80>") is None:
        return backend.decode(tokens, skip)
    names = [backend.id_to_token(token) for token in tokens if token < TOKENIZER_SIZE]
    names = [name for name in names if not (skip and name in SPECIAL_TOKENS)]
    data = (bytes.fromhex(name[3:5]) if name[:3] == "<0x" else name.replace("▁", " ").encode() for name in names)
    return b"".join(data).decode(errors="replace").removeprefix(" ")


def test_a_character_comes_with_its_last_byte(tokenizer):
    assert pieces(tokenizer, byte_tokens("🙂é".encode()))[0] == ["", "", "", "🙂", "", "é", ""]
    assert pieces(tokenizer, byte_tokens(b"\n\xf0\x9f"))[0] == ["\n", "", "", "\ufffd"]


def test_a_token_that_ends_inside_a_character_gives_the_rest_at_once(byte_level):
    assert pieces(byte_level, plain(byte_level, " €"))[0] == [" ", "€", ""]


def test_the_first_space_survives(sentencepiece):
    water = plain(sentencepiece, "water")
    for prompt in (sentencepiece.encode("the"), sentencepiece.encode("the") + [END_OF_TURN] * 40):
        assert "".join(pieces(sentencepiece, [EOS, *water], prompt)[0]) == " water"
    assert "".join(pieces(sentencepiece, water, [BOS])[0]) == "water"


def test_a_broken_end_of_the_prompt_stays_out_of_the_output(tokenizer):
    assert pieces(tokenizer, byte_tokens(b"a"), byte_tokens(b"b\xe2\x82"))[0] == ["a", ""]
    assert pieces(tokenizer, [], byte_tokens(b"b\xe2\x82"))[0] == [""]


@examples(300)
@given(text=st.text("ab t€", max_size=16), stops=st.lists(st.text("ab t€", min_size=1, max_size=4), max_size=3))
def test_stops_cut_as_if_the_text_came_a_character_at_a_time(tokenizer, text, stops):
    ends = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    end, stop = next(((end, stop) for end, stop in ends if text[:end].endswith(stop)), (len(text), None))
    for include in (False, True):
        streamed, stopped_by = pieces(tokenizer, plain(tokenizer, text), stop=stops, include_stop=include)
        assert ("".join(streamed), stopped_by) == (text[: end if include else end - len(stop or "")], stop)


def test_only_a_possible_start_of_a_stop_is_held(byte_level):
    tokens = plain(byte_level, " the water and the")
    assert pieces(byte_level, tokens, stop=["terse", "he end"]) == ([" t", "he wa", "ter and", " t", "he"], None)


def test_a_stop_may_end_inside_a_token(byte_level):
    tokens = plain(byte_level, " the water and")
    assert pieces(byte_level, tokens, stop=["e wa"]) == ([" th", "", "", ""], "e wa")
    assert pieces(byte_level, tokens, stop=["e wa"], include_stop=True) == ([" the", " wa", "", ""], "e wa")


def test_stops_are_not_sought_in_the_prompt(byte_level):
    assert pieces(byte_level, plain(byte_level, " water"), plain(byte_level, " the"), stop=["e w"])[1] is None


def test_an_unchecked_stop_is_text_but_one_that_ends_later_counts(byte_level):
    stream = TextStream(byte_level, [BOS], stop=["aba"])
    text = [stream.push(token, check_stops=index >= 3) for index, token in enumerate(byte_tokens(b"ababa"))]
    assert (text, stream.stopped_by) == (["", "", "ab", "", ""], "aba")


def test_a_special_token_is_a_stop_only_if_shown(tokenizer):
    assert pieces(tokenizer, [END_OF_TURN], stop=["<|end|>"])[1] is None
    assert pieces(tokenizer, [END_OF_TURN], stop=["<|end|>"], skip_special_tokens=False)[1] == "<|end|>"


@pytest.mark.parametrize("tokens", [[EOS], byte_tokens(b"\xff"), byte_tokens("日".encode()), byte_tokens(b"a"), [262]])
def test_time_is_linear_in_the_output(tokenizer, tokens):
    """Sixteen times the tokens would take 256 times as long if it were quadratic."""

    def seconds(count):
        start = time.thread_time()
        pieces(tokenizer, tokens * count, stop=["aaab"])
        return time.thread_time() - start

    assert seconds(8_000) < 64 * max(seconds(500), 0.005)


@pytest.mark.hub
def test_a_real_vocabulary():
    tokenizer, text = load_tokenizer(SMOLLM), "Naïve 東京の天気は晴れ 👩‍👩‍👧 Привет , it 's\n\n  done ."
    streamed, _ = pieces(tokenizer, tokenizer.encode(text), tokenizer.encode("Say:"))
    assert "".join(streamed) == text
