import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tests import tiny
from tokenmill.errors import CheckpointError, ExportError
from tokenmill.exporter.load.tokenizer import open_tokenizer
from tokenmill.exporter.verify.tokenizer import verify_tokenizer
from tokenmill.text.tokenizer import Tokenizer


def publish(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def byte_level(digits):
    """Two spaces merge before a digit only if the digit was split off first, as in SmolLM2."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ"]
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("Ġ", "Ġ")]))
    steps = [pre_tokenizers.Digits(True)] * digits + [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    return backend


def sentencepiece(*steps):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.add_special_tokens(pieces[:3])
    return backend


def pieces_of(folder, text):
    tokenizer = open_tokenizer(folder)
    tokenizer.backend.save(str(folder / "shipped.json"))
    verify_tokenizer(folder / "shipped.json", tokenizer.reference)
    return tokenizer.backend.encode(text, add_special_tokens=False).tokens


@pytest.mark.parametrize(
    "borrowed", ["GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizer", "LlamaTokenizer"]
)
def test_a_borrowed_class_does_not_replace_the_published_steps(tmp_path, borrowed):
    publish(tmp_path, byte_level(digits=True), tokenizer_class=borrowed)
    assert pieces_of(tmp_path, "e\u0301  1") == ["e", "Ì", "ģ", "ĠĠ", "1"]


PREPEND = normalizers.Prepend("▁")


@pytest.mark.parametrize(
    ("steps", "config", "text", "expected"),
    [
        ([PREPEND], {"legacy": False}, "a</s>a", "▁ a </s> a"),
        ([PREPEND], {"legacy": True}, "a</s>a", "▁ a </s> ▁ a"),
        ([PREPEND], {"add_prefix_space": False}, "a</s>a", "a </s> a"),
        ([], {}, "a", "a"),
        ([normalizers.NFKC(), PREPEND], {}, "\uff41", "▁ a"),
    ],
)
def test_only_what_the_config_says_about_spaces_corrects_the_file(tmp_path, steps, config, text, expected):
    publish(tmp_path, sentencepiece(*steps), tokenizer_class="LlamaTokenizer", **config)
    assert pieces_of(tmp_path, text) == expected.split()


def test_the_config_and_the_class_still_name_tokens_and_training_settings_go(tmp_path):
    backend = byte_level(digits=True)
    backend.enable_truncation(2)
    backend.model.dropout = 1.0
    added = {"258": {"content": "<|im_end|>", "special": True}}
    publish(tmp_path, backend, tokenizer_class="GPT2Tokenizer", added_tokens_decoder=added)
    assert pieces_of(tmp_path, "a  1<|im_end|>") == ["a", "ĠĠ", "1", "<|im_end|>"]
    assert open_tokenizer(tmp_path).special_tokens["eos_token"] == "<|endoftext|>"


def test_a_tokenizer_that_differs_fails_the_check(tmp_path):
    publish(tmp_path, byte_level(digits=False))
    with pytest.raises(ExportError, match="does not encode"):
        verify_tokenizer(tmp_path / "tokenizer.json", byte_level(digits=True))
    undecoded = byte_level(digits=False)
    undecoded.decoder = None
    with pytest.raises(ExportError, match="does not decode"):
        verify_tokenizer(tmp_path / "tokenizer.json", undecoded)


def test_an_export_ships_the_published_tokenizer(model, tmp_path):
    model.save_pretrained(tmp_path)
    publish(tmp_path, published := byte_level(digits=True), tokenizer_class="GPT2Tokenizer")
    folder = tiny.export_here(tmp_path, tmp_path / "export", precision="fp32")
    assert Tokenizer(folder / "tokenizer.json").encode("a  1") == published.encode("a  1").ids


def test_a_runaway_template_fails_the_export(checkpoint):
    with pytest.raises(CheckpointError, match=r"limit of .*--chat-template"):
        open_tokenizer(checkpoint, "{{ 'a' * 10 ** 9 }}")
