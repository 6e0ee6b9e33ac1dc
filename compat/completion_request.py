"""Friendli's V1CompletionsRequest and OpenAI's completion request, as an `api` request."""

from typing import Any, Literal

from torchberry.api.checks import check_count, refuse_with
from torchberry.api.embeddings import Replacement, SoftPrompt, pack
from torchberry.api.errors import bad_input
from torchberry.api.requests import Completion
from torchberry.compat.controls import Body, ControlsBody, Int
from torchberry.compat.reading import MAX_OBJECTS
from torchberry.compat.refusals import Spelling


class SoftPromptBody(Body):
    token_index_start: Int = 0
    token_index_end: Int = 0
    embeddings: list[float] | None = None
    id: int | None = None

    def to_soft_prompt(self) -> SoftPrompt:
        vectors = pack(self.embeddings) if self.embeddings else None
        return SoftPrompt(self.token_index_start, self.token_index_end, vectors, self.id)


class CompletionBody(ControlsBody):
    prompt: str | list[Int | str | list[Int]] | None = None
    tokens: list[Int] | None = None
    soft_prompts: list[SoftPromptBody] | None = None
    token_index_to_replace: list[Int] | None = None
    embedding_to_replace: list[float] | None = None
    position_ids: list[Int] | None = None
    generation_offset: Int | None = None

    include_output_logprobs: bool | None = None
    include_output_logits: bool | None = None
    logprobs: bool | Int | None = None
    """OpenAI's: a count of alternatives, where 0 is on."""

    add_special_tokens: Literal[True] | None = None
    best_of: Int | None = None

    @property
    def spelling(self) -> Spelling:
        ids_in_prompt = {"tokens": "prompt"} if self.prompt and not self.tokens else {}
        return {
            **super().spelling,
            **ids_in_prompt,
            "top_logprobs": "logprobs",
            "logits": "include_output_logits",
            "replace_embeddings": "token_index_to_replace/embedding_to_replace",
        }

    def to_request(self) -> Completion:
        picks_best = self.best_of not in (None, 1, self.n)
        refuse_with("torchberry", {"best_of": picks_best})
        asks_logprobs = self.logprobs is not None and self.logprobs is not False
        controls = self.controls(
            logprobs=asks_logprobs or bool(self.include_output_logprobs),
            top_logprobs=0 if self.logprobs is True else int(self.logprobs or 0),
            logits=bool(self.include_output_logits),
        )
        return Completion(
            **self.given("model", "position_ids", "generation_offset"),
            **self._prompt(),
            soft_prompts=[each.to_soft_prompt() for each in self.soft_prompts or []],
            replace_embeddings=self._replacements(),
            controls=controls,
        )

    def _prompt(self) -> dict[str, Any]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and not all(isinstance(each, int) for each in prompt):
            if len(prompt) > 1:
                raise bad_input("prompt", "`prompt` takes one prompt. Send a request for each.")
            prompt = prompt[0]
        if isinstance(prompt, list) and not self.tokens:
            return {"tokens": prompt}
        return {"prompt": prompt, "tokens": self.tokens or None}

    def _replacements(self) -> list[Replacement]:
        positions, values = self.token_index_to_replace or [], self.embedding_to_replace or []
        check_count("token_index_to_replace", positions, 0, MAX_OBJECTS)
        width = len(values) // len(positions) if positions else 0
        if width * len(positions) != len(values) or (positions and not width):
            raise bad_input(
                "embedding_to_replace",
                f"`embedding_to_replace` has {len(values)} values, which is not one vector for each"
                f" of the {len(positions)} in `token_index_to_replace`.",
            )
        return [
            Replacement(position, pack(values[rank * width : (rank + 1) * width]))
            for rank, position in enumerate(positions)
        ]
