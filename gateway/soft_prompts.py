"""Soft prompts kept by id. The gateway holds them, so an id works on every worker."""

from collections import OrderedDict
from hashlib import blake2b

from api.embeddings import SoftPrompt
from api.errors import ErrorCode, error
from api.exchange import check_size

MOST_BYTES = 256 << 20
ENTRY_BYTES = 256


class SoftPrompts:
    """The least recently used are forgotten first."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._stored: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._room = most_bytes

    def resolve(self, model: str, prompts: list[SoftPrompt]) -> list[SoftPrompt]:
        """Returns each with both its vectors and its id. `model` names the version too."""
        resolved = [self._resolve(model, prompt) for prompt in prompts]
        # Checked before they are encoded: a short request can name one large prompt many times.
        check_size(sum(len(prompt.embeddings or b"") for prompt in resolved), "soft_prompts")
        return resolved

    def _resolve(self, model: str, prompt: SoftPrompt) -> SoftPrompt:
        id, vectors = prompt.id, prompt.embeddings
        if id is None:
            digest = blake2b(f"{model}\0".encode() + (vectors or b""), digest_size=8).digest()
            id = int.from_bytes(digest) or 1
        if vectors is None and (model, id) not in self._stored:
            message = f"The soft prompt {id} is unknown or forgotten. Send its embeddings again."
            raise error(ErrorCode.SOFT_PROMPT_NOT_FOUND, message, "soft_prompts")
        if vectors is not None and (model, id) not in self._stored:
            self._stored[model, id] = vectors
            self._room -= len(vectors) + ENTRY_BYTES
        self._stored.move_to_end((model, id))
        resolved = SoftPrompt(prompt.start, prompt.end, vectors or self._stored[model, id], id)
        while self._room < 0:
            self._room += len(self._stored.popitem(last=False)[1]) + ENTRY_BYTES
        return resolved
