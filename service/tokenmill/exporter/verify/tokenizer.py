"""Checks an exported tokenizer, opened as the server opens it, against the checkpoint's."""

from pathlib import Path

import tokenizers

from tokenmill.errors import ExportError
from tokenmill.exporter.load.tokenizer import awkward_texts, edge_texts
from tokenmill.text.tokenizer import Tokenizer


def verify_tokenizer(path: Path, reference: tokenizers.Tokenizer) -> None:
    exported = Tokenizer(path)
    for text in awkward_texts() + edge_texts(reference):
        expected = reference.encode(text, add_special_tokens=False).ids
        if exported.encode(text, add_special_tokens=False) != expected:
            raise ExportError(f"The exported tokenizer does not encode {text!a} as the checkpoint's does.")
        if exported.decode(expected) != reference.decode(expected, skip_special_tokens=False):
            raise ExportError(f"The exported tokenizer does not decode {text!a} as the checkpoint's does.")
