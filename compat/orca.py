"""Friendli's `orca.TextGenerationService`."""

from array import array
from collections import defaultdict, deque

from torchberry.api.stubs.orca_pb2 import V1CompletionsRequest, V1CompletionsResponse
from torchberry.compat.completion_request import CompletionBody
from torchberry.compat.reading import convert, fields_of
from torchberry.compat.rpc import Rpc
from torchberry.compat.steps import Step, reason_name, steps_of


async def generate(rpc: Rpc, request: V1CompletionsRequest) -> None:
    body = convert(fields_of(request), CompletionBody)
    body.model, rpc.spelling = body.model or rpc.model, body.spelling
    async with rpc.gateway.generate(body.to_request(), rpc.caller) as generation:
        # Friendli's client shows no index, so each choice goes out whole before the next.
        waiting: dict[int, deque[Step]] = defaultdict(deque)
        turn = 0
        async for step in steps_of(generation):
            waiting[step.choice.index].append(step)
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


def _sampled(step: Step) -> V1CompletionsResponse:
    return V1CompletionsResponse(
        event=V1CompletionsResponse.TOKEN_SAMPLED,
        index=step.choice.index,
        token=[step.token.id],
        text=step.text,
        logprob=step.token.logprob,
        logits=array("f", step.token.logits or b""),
        finish_reason=reason_name(step.finish_reason),
        seed=step.choice.seed if step.finish_reason else None,
        score=step.choice.score if step.finish_reason else None,
    )
