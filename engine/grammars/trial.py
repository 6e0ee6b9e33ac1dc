"""Writes out a grammar and tries it, in a process of its own.

A short schema can keep llguidance busy for minutes or overflow its stack, and a thread can be
neither stopped nor survived. This process imports little, so it starts in some 30 ms.
"""

import json
import resource
import signal
import sys

from llguidance import LLMatcher, LLParserLimits

from torchberry.engine.grammars.schemas import enforceable

SECONDS = 0.5
STACK_BYTES = 1 << 20
"""Well below that of the threads that compile it again and follow it."""
LIMITS = LLParserLimits(
    max_grammar_size=100_000, max_lexer_states=50_000, max_items_in_row=8192, verbose_errors=False
)
# llguidance would otherwise allow only its own way of tokenizing text that has no choice.
OPENING = '%llguidance {"no_forcing": true}\nstart: " " body\n'


def write_out(parts: str) -> str:
    """`parts` is a JSON list of Lark text and of schemas."""
    return OPENING + "".join(
        part if isinstance(part, str) else f"%json {json.dumps(enforceable(part))}"
        for part in json.loads(parts)
    )


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # its signal ends the process
    source = write_out(sys.stdin.read())
    LLMatcher.validate_grammar(source, limits=LIMITS)
    json.dump(source, sys.stdout)
