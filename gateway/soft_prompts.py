"""Soft prompts kept by id. The gateway holds them, so an id works on every worker."""

from collections import Counter, OrderedDict
from hashlib import blake2b

from torchberry.api.embeddings import SoftPrompt
from torchberry.api.errors import ErrorCode, error
from torchberry.api.exchange import check_size

MAX_BYTES = 256 << 20
ENTRY_BYTES = 256


class SoftPrompts:
    """Each is its caller's. The caller who holds most loses its least recently used first."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._stored: dict[str, OrderedDict[tuple[str, int], bytes]] = {}
        self._held: Counter[str] = Counter()
        self._room = max_bytes

    def resolve(self, caller: str, model: str, prompts: list[SoftPrompt]) -> list[SoftPrompt]:
        """Returns each with both its vectors and its id. `model` names the version too."""
        resolved = [self._resolve(caller, model, prompt) for prompt in prompts]
        # Checked before they are encoded: a short request can name one large prompt many times.
        check_size(sum(len(prompt.embeddings or b"") for prompt in resolved), "soft_prompts")
        return resolved

    def _resolve(self, caller: str, model: str, prompt: SoftPrompt) -> SoftPrompt:
        id, vectors = prompt.id, prompt.embeddings
        if id is None:
            digest = blake2b(f"{model}\0".encode() + (vectors or b""), digest_size=8).digest()
            id = int.from_bytes(digest) or 1
        if (model, id) not in self._stored.get(caller, ()):
            if vectors is None:
                told = f"The soft prompt {id} is unknown or forgotten. Send its embeddings again."
                raise error(ErrorCode.SOFT_PROMPT_NOT_FOUND, told, "soft_prompts")
            self._stored.setdefault(caller, OrderedDict())[model, id] = vectors
            self._count(caller, len(vectors) + ENTRY_BYTES)
        own = self._stored[caller]
        own.move_to_end((model, id))
        resolved = SoftPrompt(prompt.start, prompt.end, vectors or own[model, id], id)
        while self._room < 0:
            self._forget_one()
        return resolved

    def _forget_one(self) -> None:
        [(caller, _)] = self._held.most_common(1)
        self._count(caller, -len(self._stored[caller].popitem(last=False)[1]) - ENTRY_BYTES)
        if not self._stored[caller]:
            del self._stored[caller], self._held[caller]

    def _count(self, caller: str, size: int) -> None:
        self._held[caller] += size
        self._room -= size
