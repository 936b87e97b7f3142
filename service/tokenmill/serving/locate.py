"""What MODEL means: a folder to serve as it is, a name in the store, or a checkpoint to export."""

from tokenmill.errors import CheckpointError
from tokenmill.exports.exporter import Exporter
from tokenmill.store.card import Card, own_card
from tokenmill.store.folders import Store
from tokenmill.store.foreign import foreign_card, is_foreign_folder
from tokenmill.store.manifest import is_model_folder
from tokenmill.store.recipe import ExportRequest


def locate(request: ExportRequest, store: Store, exporter: Exporter, graph: str | None = None) -> Card:
    """`graph` picks among the ONNX files of another tool's folder."""
    folder = request.find_folder(request.model) or store.find(request.model)
    if folder and not is_model_folder(folder) and (graph or is_foreign_folder(folder)):
        card = foreign_card(folder, graph)
    elif graph:
        raise CheckpointError(
            f"--onnx-file is for another tool's ONNX folder, and {request.model} is not one."
        )
    elif folder and is_model_folder(folder):
        card = own_card(folder)
    else:
        return own_card(exporter.stored(request, store))
    if request.revision or request.tokenizer or request.chat_template:
        raise CheckpointError(
            f"{request.model} is an export, so --revision, --tokenizer and --chat-template cannot apply."
        )
    if request.options.precision not in (None, card.precision):
        raise CheckpointError(
            f"--precision is {request.options.precision}, but {request.model} is {card.precision}."
        )
    return card
