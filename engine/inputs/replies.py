"""What a request's replies may hold beside text, and which grammars bind each part."""

import re

from torchberry.api.formats import ResponseFormat
from torchberry.api.requests import Chat, Generate
from torchberry.engine.grammars.guide import Rules
from torchberry.engine.inputs.prompts import Prompt
from torchberry.engine.loading.model import LoadedModel
from torchberry.engine.sampling.params import StopCriteria
from torchberry.engine.text.reply import GAP, HEAD, TAIL, Phase, ReplyForm

NO_OPENING_TAG = ResponseFormat(regex=r"\s*([^<\s](?s:.*))?")


def reply_form(model: LoadedModel, request: Generate, prompt: Prompt) -> ReplyForm | None:
    template, tokenizer = model.chat_template, model.tokenizer
    if not (isinstance(request, Chat) and template and (request.tools or template.thinking)):
        return None
    syntax, thinking, marker = template.syntax, template.thinking, tokenizer.marker
    first = Phase.OPENING
    if thinking and prompt.last_marker != thinking.closer:
        first = Phase.THINKING if prompt.last_marker else Phase.START
    names = [tool.name for tool in request.callable_tools]
    openers = [marker(syntax.opener)] * bool(request.tools)
    # With no marker, only a listed name tells a call from an answer in JSON.
    heads = [head.encode() for name in names if syntax.bare for head in syntax.heads(name)]
    ending = rb"\s*[\],]" if syntax.in_list else rb"\s*" + re.escape(marker(syntax.closer))
    return ReplyForm(
        first=first,
        after_thinking=Phase.GAP if _is_bound(request) else Phase.SPACE,
        think_opener=marker(thinking.opener if thinking else ""),
        think_closer=marker(thinking.closer if thinking else ""),
        call_openers=openers + heads,
        late_openers=[] if _is_bound(request) else openers,
        head=re.compile(b"(?:%s)?%s" % (re.escape(marker(syntax.opener)), HEAD)),
        tail=re.compile(TAIL + ending),
        names=frozenset(names),
        plain={
            own: b"" if id in tokenizer.special else tokenizer.data(id)
            for id, own in tokenizer.marker_tokens.items()
        },
        forced=bool(request.controls.forced_output_tokens),
    )


def reply_rules(
    model: LoadedModel, request: Generate, form: ReplyForm | None, stop_criteria: StopCriteria
) -> Rules | None:
    controls, compiler, template = request.controls, model.grammars, model.chat_template
    answers = [compiler.format(controls.response_format)] if controls.response_format else []
    phases = {}
    if isinstance(request, Chat) and request.tools and template:
        tools, several = (
            request.callable_tools,
            request.parallel_tool_calls and not request.tool_name,
        )
        calls = [compiler.calls(tools, template.syntax, several)] if tools else []
        phases[Phase.HEAD] = calls
        answers = calls if request.must_call else answers and answers + calls
    if not answers and _would_echo_tags(model, request):
        phases[Phase.OPENING] = [compiler.format(NO_OPENING_TAG), *phases.get(Phase.HEAD, [])]
    if controls.forced_output_tokens or controls.beams or not (answers or phases):
        return None
    if answers:
        phases[Phase.OPENING] = answers
    if answers and form and template and template.thinking:
        phases[Phase.START] = [*answers, compiler.marker(template.thinking.opener)]
        phases[Phase.GAP] = [compiler.marker(GAP.decode())]
    vocabulary = compiler.vocabulary
    first = form.first if form else Phase.OPENING
    return Rules(
        vocabulary, first, phases, vocabulary.mask_of(stop_criteria.eos_tokens), bool(answers)
    )


def _would_echo_tags(model: LoadedModel, request: Generate) -> bool:
    """A model that never learnt our tags answers a result by copying them, if it may."""
    template = model.chat_template
    if not isinstance(request, Chat) or template is None or template.thinking:
        return False
    return template.ends_with_our_tags(request.messages, request.tools)


def _is_bound(request: Chat) -> bool:
    controls = request.controls
    return bool(controls.response_format or request.must_call) and not controls.forced_output_tokens
