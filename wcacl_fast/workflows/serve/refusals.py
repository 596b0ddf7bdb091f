"""Why a request gets no answer. 413, 422 and 429 mean what they do in text-embeddings-inference."""

import logging
import traceback
from http import HTTPStatus

from wcacl_fast.errors import InputError

log = logging.getLogger(__name__)


class Refusal(Exception):
    """Its message goes to the client, and never into the log."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = int(status)


def refusal_for(error: BaseException) -> Refusal:
    """Leaves the traceback behind, which would keep a whole batch in memory."""
    if isinstance(error, Refusal):
        return Refusal(error.status, str(error))
    if isinstance(error, InputError):
        return Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
    if isinstance(error, RecursionError):
        return Refusal(
            HTTPStatus.UNPROCESSABLE_ENTITY, "The brackets are nested too deeply. Send plain rows."
        )
    # An exception's message may quote a row, and its places in the code cannot.
    name, frames = type(error).__name__, reversed(traceback.extract_tb(error.__traceback__))
    log.error("A request failed with %s at %s", name, ", ".join(f"{f.filename}:{f.lineno}" for f in frames))
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"The server failed with {name}. Its log says where.")
