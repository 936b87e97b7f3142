"""The manifest: what a model folder holds, where it came from, and how it checked out."""

import errno
import hashlib
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError

from tokenmill.errors import DamagedFolderError, ModelFolderError
from tokenmill.store.options import ExportOptions, Record
from tokenmill.store.state import LayerState, ModelShape

FORMAT_VERSION = 2
EXPORTER_VERSION = 3  # Raise it when the same checkpoint would give a different folder.

MANIFEST = "tokenmill.json"
GRAPH = "model.onnx"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"


class Identity(Record):
    """Two exports with the same identity are interchangeable."""

    content: str  # The hub commit, or a hash of a local checkpoint's files.
    extras: str | None  # A hash of any adapter, other tokenizer or other chat template.
    options: ExportOptions
    exporter: int = EXPORTER_VERSION

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest()[:12]


class Origin(Record):
    name: str  # The hub id, or the name of the local folder.
    revision: str | None  # As it was asked for. None for a local folder.


class Geometry(Record):
    """Describes a graph whose cache is rows, with all layers alike."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    cache_type: Literal["float32", "float16"] = "float32"
    folded: bool = False  # Whether the packed layout's decode lane folds query heads into slots.

    @property
    def shape(self) -> ModelShape:
        """With no windows, since such a graph keeps every token, and masks those outside."""
        layer = LayerState(
            heads=self.heads,
            kv_heads=self.kv_heads,
            key_size=self.head_size,
            value_size=self.head_size,
            cache_type=self.cache_type,
        )
        return ModelShape(
            layers=(layer,) * self.layers,
            vocabulary=self.vocabulary,
            context=self.context,
            folded=self.folded,
        )


class GenerationDefaults(Record):
    stop_token_ids: list[int]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, config: dict[str, Any], ends: list[int | list[int] | None]) -> Self:
        """From a generation_config.json, and each place that names end tokens."""
        stops = {id for end in ends for id in (end if isinstance(end, list) else [end]) if id is not None}
        options = {name: config[name] for name in cls.model_fields if config.get(name) is not None}
        return cls.model_validate(options | {"stop_token_ids": sorted(stops)})


class Agreement(Record):
    """How closely the export followed transformers over some positions."""

    positions: int
    max_logit_difference: float
    mean_kl: float
    same_top_token: float


class Verification(Record):
    gate: str
    overall: Agreement
    parts: dict[str, Agreement]
    repeatable: bool  # Whether different schedules gave the same bits.
    same_on_any_cpu: bool = False

    def table(self) -> str:
        lines = [
            f"{'Against transformers':22}{'positions':>10}{'logit diff':>12}{'mean KL':>10}{'same top':>10}"
        ]
        for name, found in [*sorted(self.parts.items()), ("overall", self.overall)]:
            figures = f"{found.max_logit_difference:12.3g}{found.mean_kl:10.2g}{found.same_top_token:10.1%}"
            lines.append(f"  {name:20}{found.positions:10}{figures}")
        where = ", and on any CPU" if self.same_on_any_cpu else ""
        same = f" Logits are the same bits under any load{where}." if self.repeatable else ""
        return "\n".join([*lines, f"The gate is {self.gate}.{same}"])


class PrecisionPlan(Record):
    """The layers that needed more than the export's precision."""

    precise_first_token: frozenset[str] = frozenset()  # Only in format 1.
    in_int8: frozenset[str] = frozenset()
    in_float: frozenset[str] = frozenset()


class StoredFile(Record):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Signature(Record):
    """Each of the graph's inputs and outputs, with its type and shape."""

    inputs: dict[str, str]
    outputs: dict[str, str]


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    created: int  # Unix time.
    identity: Identity
    origin: Origin
    as_published: bool  # With the origin's own tokenizer and chat template.
    architecture: str
    geometry: Geometry | None = None  # A folder has one of these two. A paged graph has the second.
    shape: ModelShape | None = None
    generation: GenerationDefaults
    special_tokens: dict[str, str]
    response_template: dict[str, Any] | None = None
    plan: PrecisionPlan
    verification: Verification
    signatures: dict[str, Signature]  # By graph file.
    files: dict[str, StoredFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def check_sizes(self, folder: Path) -> None:
        for name, stored in self.files.items():
            with _reading(file := folder / name):
                if not file.is_file() or file.stat().st_size != stored.size:
                    raise _damaged(file, f"is missing, or is not the {stored.size} bytes that were exported")

    def check_hashes(self, folder: Path) -> None:
        for name, stored in self.files.items():
            with _reading(file := folder / name):
                if StoredFile.of(file) != stored:
                    raise _damaged(file, "was altered after the export")

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads a folder's manifest, and checks that the files it lists are there at full size."""
        manifest = cls.parse(folder)
        manifest.check_sizes(folder)
        return manifest

    @classmethod
    def parse(cls, folder: Path) -> Self:
        """Reads a folder's manifest, whatever the state of its other files."""
        with _reading(path := folder / MANIFEST):
            text = path.read_bytes()
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            if (folder / GRAPH).is_file():
                raise _damaged(path, "is not JSON") from None
            raise ModelFolderError(f"{path} is not a manifest of Tokenmill's: it is not JSON.") from None
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise LaterFormatError(f"{folder} has format version {version}. Upgrade Tokenmill to open it.")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            mistake = error.errors()[0]
            raise ModelFolderError(
                f"{path} is not a manifest that this release can read "
                f"({'.'.join(map(str, mistake['loc'])) or 'top level'}: {mistake['msg']}). "
                "If no later release made it, remove the folder and export the model again."
            ) from None


class LaterFormatError(ModelFolderError):
    """A later release of Tokenmill made the folder."""


def is_model_folder(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def _damaged(file: Path, problem: str) -> DamagedFolderError:
    return DamagedFolderError(
        f"{file} {problem}. To repair it, run `tokenmill export` on its checkpoint, "
        f"with the same options and --output {shlex.quote(str(file.parent))}"
    )


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EIO:
            raise _damaged(file, "cannot be read from the disk") from None
        raise ModelFolderError(f"Cannot read {file}: {error.strerror}.") from None
