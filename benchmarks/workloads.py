"""The requests that the servers get. The text is Python's own manual and standard library."""

import argparse
import calendar
import difflib
import inspect
import random
import shutil
import statistics
import tarfile
from dataclasses import dataclass
from functools import cached_property
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.servers import checkpoint

SAMPLED = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0, "ignore_eos": True}
GREEDY = {"temperature": 0}
_MODULES = (argparse, calendar, difflib, shutil, statistics, tarfile)


@dataclass(frozen=True)
class Workload:
    clients: int
    bodies: list[dict]  # A body's `turns` are further messages, each sent with the conversation so far.


class Workloads:
    """The same seed gives every server the same requests. Each round takes another seed."""

    def __init__(self, model):
        self._tokenizer = Tokenizer.from_file(f"{checkpoint(model)}/tokenizer.json")

    @cached_property
    def texts(self):
        prose = " ".join(" ".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))).split())
        code = "\n".join(map(inspect.getsource, _MODULES))
        return [self.encode(prose), self.encode(code)]

    def encode(self, text):
        return self._tokenizer.encode(text).ids

    def passage(self, rng, length):
        tokens = rng.choice(self.texts)
        start = rng.randrange(len(tokens) - length)
        return self._tokenizer.decode(tokens[start : start + length])

    def make(self, name, seed):
        return getattr(self, name)(random.Random(f"{name} {seed}"))

    def chat(self, rng):
        sizes = [(rng.randint(100, 420), rng.randint(32, 128)) for _ in range(32)]
        return Workload(16, [{"prompt": self.passage(rng, p), "max_tokens": n, **SAMPLED} for p, n in sizes])

    def single(self, rng):
        return Workload(
            1, [{"prompt": self.passage(rng, 140), "max_tokens": 128, **SAMPLED} for _ in range(3)]
        )

    def fresh(self, rng):
        """So hot that the text does not repeat, and n-gram drafts gain nothing."""
        hot = {**SAMPLED, "temperature": 1.5}
        return Workload(1, [{"prompt": self.passage(rng, 40), "max_tokens": 128, **hot} for _ in range(3)])

    def deep(self, rng):
        return Workload(1, [{"prompt": self.passage(rng, 6000), "max_tokens": 128, **SAMPLED}])

    def turns(self, rng):
        def conversation():
            later = [self.passage(rng, 40) for _ in range(4)]
            return {"prompt": self.passage(rng, 200), "turns": later, "max_tokens": 24, **SAMPLED}

        return Workload(8, [conversation() for _ in range(48)])

    def long(self, rng):
        return Workload(
            1, [{"prompt": self.passage(rng, 1600), "max_tokens": 1, **SAMPLED} for _ in range(2)]
        )

    def shared(self, rng):
        prefix = self.passage(rng, 1000)
        return Workload(
            8,
            [
                {"prompt": f"{prefix}\n{self.passage(rng, 50)}", "max_tokens": 32, **SAMPLED}
                for _ in range(16)
            ],
        )

    def edit(self, rng):
        functions = [
            function for module in _MODULES for _, function in inspect.getmembers(module, inspect.isfunction)
        ]
        fitting = [
            f
            for f in functions
            if f.__code__.co_argcount and 110 < len(self._tokenizer.encode(inspect.getsource(f))) < 200
        ]
        return Workload(
            1, [{"prompt": _edit_prompt(f), "max_tokens": 160, **GREEDY} for f in rng.sample(fitting, 4)]
        )

    def greedy(self, rng):
        """Questions whose answers copy nothing from the prompt, for a draft model."""
        asked = rng.sample(
            ["a hash table", "the water cycle", "binary search", "a vaccine", "compound interest"], 2
        )
        prompts = [
            f"<|im_start|>user\nExplain how {topic} works.<|im_end|>\n<|im_start|>assistant\n"
            for topic in asked
        ]
        return Workload(1, [{"prompt": prompt, "max_tokens": 96, **GREEDY} for prompt in prompts])


def _edit_prompt(function):
    task = f"Repeat this function, with its name changed to `{function.__name__}_v2`."
    return (
        f"<|im_start|>user\n{task}\n\n```python\n{inspect.getsource(function)}```<|im_end|>\n"
        "<|im_start|>assistant\n```python\n"
    )
