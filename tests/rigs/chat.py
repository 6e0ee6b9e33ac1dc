"""Tiny random models with small templates in each call syntax, as no test model has its own."""

import functools
import json

from transformers import AutoTokenizer

from tests.rigs.engine import load
from tests.rigs.models import SMOL, folder_of, save_tiny_model
from torchberry.api.controls import Controls
from torchberry.api.requests import Chat, Message, Role
from torchberry.api.tools import Tool

PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
HERMES = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
LLAMA = (
    "{% for t in tools or [] %}{{ t | tojson(indent=4) }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n"
    "{% for c in m.tool_calls or [] %}"
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
MISTRAL = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ", " if not loop.last }}'
    "{% endfor %}]<|im_end|>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
TEMPLATES = {
    "ours": PLAIN,
    "hermes": HERMES,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "may think": HERMES + "{% if no_thinking %}<think>\n\n</think>\n\n{% endif %}",
    "thinks": HERMES + "<think>\n{# until </think> #}",
    "has thought": HERMES + "<think>\n\n</think>\n\n",
}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2]}},
    "required": ["city"],
}
LIGHT = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SCHEMAS = {"get_weather": WEATHER, "get": LIGHT, "ping": {"const": {}}}
TOOLS = [
    Tool("get_weather", "The weather in a city.", json.dumps(WEATHER)),
    Tool("get", None, json.dumps(LIGHT)),
    Tool("ping"),
]


@functools.cache
def chat_model(root, template, own_tokens):
    """With SmolLM2's tokenizer. Its markers are tokens of their own, or text like any other."""
    folder = root / f"{template} {own_tokens}"
    pretrained = AutoTokenizer.from_pretrained(folder_of(SMOL))
    if own_tokens:
        pretrained.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        pretrained.add_tokens(["[TOOL_CALLS]", "<|python_tag|>"], special_tokens=True)
    pretrained.chat_template = TEMPLATES[template]
    sizes = {"vocab_size": len(pretrained), "max_position_embeddings": 2048, "num_hidden_layers": 1}
    save_tiny_model(folder, eos_token_id=2, **sizes)
    pretrained.save_pretrained(folder)
    return load(folder), pretrained


def chat(messages=None, **fields):
    form = {name: fields.pop(name) for name in Chat.__struct_fields__ if name in fields}
    messages = messages or [Message(Role.USER, "Hi")]
    return Chat(messages=messages, **form, controls=Controls(**{"seed": [0], **fields}))
