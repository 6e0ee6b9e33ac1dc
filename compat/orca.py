"""Friendli's `orca.TextGenerationService`."""

from array import array
from collections import defaultdict, deque

from torchberry.api.stubs.orca_pb2 import V1CompletionsRequest, V1CompletionsResponse
from torchberry.compat.completion_request import CompletionBody
from torchberry.compat.reading import convert, fields_of
from torchberry.compat.rpc import Rpc
from torchberry.compat.token_stream import StreamedToken, reason_name, tokens_of


async def generate(rpc: Rpc, request: V1CompletionsRequest) -> None:
    body = convert(fields_of(request), CompletionBody)
    body.model, rpc.spelling = body.model or rpc.model, body.spelling
    async with rpc.gateway.generate(body.to_request(), rpc.caller) as generation:
        # Friendli's client shows no index, so each choice goes out whole before the next.
        waiting: dict[int, deque[StreamedToken]] = defaultdict(deque)
        turn = 0
        async for streamed in tokens_of(generation):
            waiting[streamed.choice.index].append(streamed)
            while waiting[turn]:
                due = waiting[turn].popleft()
                await rpc.write(_sampled(due))
                turn += due.finish_reason is not None
    await rpc.write(
        V1CompletionsResponse(
            event=V1CompletionsResponse.COMPLETE,
            soft_prompt_ids=filter(None, generation.soft_prompt_ids),
            prompt_tokens=generation.usage.prompt_tokens,
            completion_tokens=generation.usage.completion_tokens,
        )
    )


def _sampled(streamed: StreamedToken) -> V1CompletionsResponse:
    return V1CompletionsResponse(
        event=V1CompletionsResponse.TOKEN_SAMPLED,
        index=streamed.choice.index,
        token=[streamed.token.id],
        text=streamed.text,
        logprob=streamed.token.logprob,
        logits=array("f", streamed.token.logits or b""),
        finish_reason=reason_name(streamed.finish_reason),
        seed=streamed.choice.seed if streamed.finish_reason else None,
        score=streamed.choice.score if streamed.finish_reason else None,
    )
