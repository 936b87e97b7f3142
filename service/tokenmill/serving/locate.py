"""What MODEL means: a folder to serve as it is, a name in the store, or a checkpoint to export."""

from tokenmill.errors import CheckpointError
from tokenmill.exports.exporter import Exporter
from tokenmill.store.folders import Store
from tokenmill.store.foreign import foreign_spec, is_foreign_folder
from tokenmill.store.manifest import is_model_folder
from tokenmill.store.pinning import ExportRequest
from tokenmill.store.spec import ModelSpec, own_spec


def locate(request: ExportRequest, store: Store, exporter: Exporter, graph: str | None = None) -> ModelSpec:
    """`graph` picks among the ONNX files of another tool's folder."""
    folder = request.find_folder(request.model) or store.find(request.model)
    if folder and not is_model_folder(folder) and (graph or is_foreign_folder(folder)):
        spec = foreign_spec(folder, graph)
    elif graph:
        raise CheckpointError(
            f"--onnx-file is for another tool's ONNX folder, and {request.model} is not one."
        )
    elif folder and is_model_folder(folder):
        spec = own_spec(folder)
    else:
        return exporter.servable(request, store)
    if request.revision or request.tokenizer or request.chat_template:
        raise CheckpointError(
            f"{request.model} is an export, so --revision, --tokenizer and --chat-template cannot apply."
        )
    if request.options.precision not in (None, spec.precision):
        raise CheckpointError(
            f"--precision is {request.options.precision}, but {request.model} is {spec.precision}."
        )
    return spec
