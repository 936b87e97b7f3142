"""An estimate of the memory that one request's prompts and reply can take, and the limit on it."""

from tokenmill.errors import InvalidRequestError
from tokenmill.serving.request import Request

MOST_REPLY_BYTES = 1 << 30

# The server's peak resident memory for a reply that is not streamed, divided by its tokens and rounded up.
_GENERATED_TOKEN_BYTES = 1000  # Measured on chats, whose logprobs are the largest: 901.
_GENERATED_ALTERNATIVE_BYTES = 750  # 707
_SCORED_TOKEN_BYTES = 700  # Measured on completions with `echo`: 658.
_SCORED_ALTERNATIVE_BYTES = 270  # 251
# From the sizes of Python's objects.
_PROMPT_TOKEN_BYTES = 40  # An int and the list's pointer to it. A prompt's choices share the list.
_ECHOED_CHARACTER_BYTES = 10  # At most 4 in the string and 6 in the JSON.


class Footprint:
    """Prompts are added one at a time, so that a request is refused before the rest of it is tokenized."""

    def __init__(self, request: Request) -> None:
        alternatives = request.logprobs or 0
        self._n, self._prompts = request.options.n or 1, len(request.prompts)
        self._generated = _GENERATED_TOKEN_BYTES + alternatives * _GENERATED_ALTERNATIVE_BYTES
        self._scored = (_SCORED_TOKEN_BYTES + alternatives * _SCORED_ALTERNATIVE_BYTES) * request.score_prompt
        self._bytes = 0

    @property
    def spare_tokens(self) -> int:
        """How many more tokens each choice can generate within the limit."""
        return (MOST_REPLY_BYTES - self._bytes) // (self._prompts * self._n * self._generated)

    def add(self, prompt_tokens: int, echoed_characters: int, reply_tokens: int) -> None:
        prompt = prompt_tokens * self._scored + echoed_characters * _ECHOED_CHARACTER_BYTES
        reply = reply_tokens * self._generated
        self._bytes += prompt_tokens * _PROMPT_TOKEN_BYTES + self._n * (prompt + reply)
        if self._bytes > MOST_REPLY_BYTES:
            raise InvalidRequestError(
                "max_tokens" if reply > prompt else "prompt",
                f"the reply could take more than the limit of {MOST_REPLY_BYTES >> 20} MiB of memory. "
                "Ask for fewer tokens, choices or logprobs, or split the prompts over several requests.",
            )
