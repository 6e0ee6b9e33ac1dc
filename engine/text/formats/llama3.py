"""Llama 3.1 to 3.3: one JSON object, which is the whole answer."""

from torchberry.engine.text.syntax import ChatFormat, Either, json_head

FORMAT = ChatFormat(
    name="llama3",
    sign=r'\{"name": [^,{]+, "parameters": ',
    openers=("<|python_tag|>",),
    begin=Either("", "<|python_tag|>"),
    head=("{", Either("", '"type": "function", '), json_head("parameters")),
    tail="}",
    bare=True,
)
