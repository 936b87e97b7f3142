"""Every error that Tokenmill reports to a person. The message says what is wrong and what to do."""


class TokenmillError(Exception):
    """The root of the tree."""


class CheckpointError(TokenmillError):
    """A checkpoint cannot be found, or is not one that can be read safely."""


class ExportError(TokenmillError):
    """An export could not be made or failed its check. Nothing was published."""


class ModelFolderError(TokenmillError):
    """An exported folder cannot be opened with the given settings."""


class DamagedFolderError(ModelFolderError):
    """An exported folder no longer holds what was exported. Exporting into it again repairs it."""


class InvalidRequestError(TokenmillError):
    """A request is wrong in the named field."""

    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field, self.problem = field, problem


class NotFoundError(InvalidRequestError):
    """A request names a model or an export job that is not there."""


class ConflictError(TokenmillError):
    """A model is in use, or its name is."""


class NotReadyError(TokenmillError):
    """No model can answer yet."""


class OverloadedError(TokenmillError):
    """The queue is full, or a request waited in it for too long."""


class GenerationError(TokenmillError):
    """The model failed while it worked on a request."""
