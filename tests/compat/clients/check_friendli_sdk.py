"""Friendli's newer SDK, which alone has the tokenizer's routes."""

from friendli import SyncFriendli
from given import FACTS, GREEDY, HI

container = SyncFriendli(token="none", server_url=FACTS.url).container
HERE = {"server_url": FACTS.url}


def test_the_tokenizer_goes_both_ways():
    tokens = container.token.tokenize(model=FACTS.model, prompt=FACTS.prompt, **HERE).tokens
    assert tokens == FACTS.prompt_tokens
    assert container.token.detokenize(model=FACTS.model, tokens=tokens, **HERE).text == FACTS.prompt


def test_a_completion_comes_whole_or_streams():
    assert container.completions.complete(request=GREEDY, **HERE).choices[0].tokens == FACTS.tokens
    chunks = container.completions.complete(request=GREEDY | {"stream": True}, **HERE)
    assert "".join(chunk.data.choices[0].text for chunk in chunks) == FACTS.text


def test_a_chat_comes_whole_or_streams():
    fields = {"messages": HI, "temperature": 0, **HERE}
    assert container.chat.complete(**fields).choices[0].message.content == FACTS.greeting
    chunks = container.chat.complete(**fields, stream=True)
    assert "".join(chunk.data.choices[0].delta.content or "" for chunk in chunks) == FACTS.greeting


def test_a_stream_that_pauses_is_read():
    chunks = container.chat.complete(messages=HI, stream=True, server_url=FACTS.scripted_url)
    assert "".join(chunk.data.choices[0].delta.content or "" for chunk in chunks) == "user: Hi"
