"""Tiny random checkpoints of real architectures, and exports of them made in this process."""

import logging
import warnings
from functools import cache
from importlib.resources import files
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tokenmill.cache.driver import Driver
from tokenmill.exporter.pipeline import export
from tokenmill.exports.messages import ChildJob
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.runner import RunnerConfig
from tokenmill.store.options import ExportOptions
from tokenmill.store.pinning import ExportRequest
from tokenmill.store.spec import own_spec

CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENS = 500
SIZES = {
    "vocab_size": TOKENS + 12,  # As in many real models, some ids have no token.
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # At the default, a model with a layer missing would still pass.
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def corpus():
    return (files("tokenmill.exporter.verify") / "texts/tune/prose.txt").read_text(encoding="utf-8")


@cache
def byte_level_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([corpus()], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML
    )


def make_model(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | settings)
    )
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Gains of 1 and biases of 0 would hide one that is lost.
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_checkpoint(folder, model, **options):
    model.save_pretrained(folder, **options)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def export_here(checkpoint, folder, tokenizer=None, chat_template=None, **options):
    """As the child process does, without the seconds that it takes to import torch."""
    request = ExportRequest(str(checkpoint), None, ExportOptions(**options), tokenizer, chat_template)
    pinned = request.pin(request.options.resolved())
    Path(folder).mkdir(parents=True)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            export(ChildJob(pinned=pinned, folder=folder, threads=2), lambda progress: None)
    finally:
        logging.disable(logging.NOTSET)
    return folder


def open_folder(folder, rows=4):
    spec = own_spec(folder)
    return open_runner(spec.layout, RunnerConfig.of(spec, rows, spec.shape.context))


def runner_of(folder, rows=4):
    """With its cache, so that any span can be run."""
    return Driver(open_folder(folder, rows))


@torch.no_grad()
def logits_of(model, tokens):
    model.set_attn_implementation("eager")
    return model(torch.tensor([tokens])).logits[0].numpy()
