"""A stand-in for a model that thinks, speaks and calls tools unasked, as no test model does.

Once it has its results, or with no tools, it answers with all that it has read. So a client's
last answer shows what became of the whole conversation on its way there and back.
"""

import asyncio
import contextlib
import json

from msgspec.structs import replace

from tests.rigs.scripted import scripted_site, seeded
from torchberry.api.events import Accepted, CallPart, Ended, FinishReason, Sampled, Started, Token
from torchberry.api.requests import Chat, Role
from torchberry.gateway.generation import Generation

PAUSE_SECONDS = 0.02


@contextlib.asynccontextmanager
async def agent_site():
    async with scripted_site() as site:
        site.gateway.generate = _generate
        site.gateway.callers["Bearer none"] = ""
        yield site


@contextlib.asynccontextmanager
async def _generate(request, caller):
    request.check()
    generation = Generation("scripted", replace(request, controls=seeded(request.controls)))
    writing = asyncio.create_task(_write(generation, _reply(request)))
    try:
        yield generation
    finally:
        writing.cancel()


def _reply(request):
    if not isinstance(request, Chat):
        return [{"delta": request.prompt}], FinishReason.STOP
    thought = [{"reasoning": text, "is_reasoning": True} for text in ("Let me ", "think.")]
    if not request.tools or request.messages[-1].role is Role.TOOL:
        lines = _transcript(request.messages).splitlines(keepends=True)
        return [*thought, *({"delta": line} for line in lines)], FinishReason.STOP
    pieces = [*thought, {"delta": "I will "}, {"delta": "look."}]
    for index, city in enumerate(["Paris", "Rome"]):
        pieces.append({"calls": [CallPart(index, request.tools[0].name, '{"city": ')]})
        pieces.append({"calls": [CallPart(index, None, f'"{city}"}}')]})
    return pieces, FinishReason.TOOL_CALLS


def _transcript(messages):
    lines, calls = [], {}
    for message in messages:
        own = {
            c.call_id: f"{c.name}({json.loads(c.arguments)['city']})" for c in message.tool_calls
        }
        calls |= own
        thought = message.reasoning and f"[{message.reasoning}]"
        said = " ".join(filter(None, [thought, message.content, *own.values()]))
        lines.append(f"{calls.get(message.tool_call_id, message.role.value)}: {said}")
    return "\n".join(lines)


async def _write(generation, reply):
    pieces, reason = reply
    generation.apply(Accepted(10))
    generation.apply(Started(4))
    for piece in [*pieces, {"finish_reason": reason}]:
        await asyncio.sleep(PAUSE_SECONDS)
        generation.apply(Sampled(0, Token(1, b""), **{"delta": ""} | piece))
    generation.apply(Ended())
