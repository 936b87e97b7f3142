from tempfile import NamedTemporaryFile

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from tests.engine.harness import tokenizer as byte_level
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.stops import StopScanner
from tokenmill.text.tokenizer import Tokenizer


def sentencepiece():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    model = models.BPE(
        {piece: id for id, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    with NamedTemporaryFile() as file:
        backend.save(file.name)
        return Tokenizer(file.name)


@pytest.mark.parametrize("tokenizer", [byte_level(), sentencepiece()], ids=["byte level", "sentencepiece"])
@given(prompt=st.text("ab 🦜語", min_size=1), reply=st.text("ab \n🦜語é", max_size=80))
def test_streamed_pieces_join_to_the_text(tokenizer, prompt, reply):
    head, tokens = tokenizer.encode(f"{prompt}\n"), tokenizer.encode(f"{prompt}\n{reply}")
    detokenizer = Detokenizer(tokenizer, head)
    assert (
        "".join(detokenizer.add(token) for token in tokens[len(head) :]) == reply
        or tokens[: len(head)] != head
    )


def test_special_tokens_have_no_text_unless_shown():
    assert Detokenizer(byte_level(), [40]).add(1) == ""
    assert Detokenizer(byte_level(), [40], frozenset({1})).add(1) == "<|im_start|>"


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3))
def test_stop_strings_cut_the_text_wherever_the_pieces_fall(pieces, stops):
    text = "".join(pieces)
    ends = (text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    head = next(ends, None)
    expected = text if head is None else min((head.removesuffix(stop) for stop in stops), key=len)
    scanner, sent = StopScanner(stops), ""
    for piece in pieces:
        sent += "" if scanner.found else scanner.add(piece)
    assert (sent + scanner.held, scanner.found is None) == (expected, head is None)
