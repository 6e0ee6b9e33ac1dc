import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from tests.rigs.models import SMOL, T5, tokenizer_of
from torchberry.api.errors import RequestError
from torchberry.api.requests import Message, Role, Templated
from torchberry.engine.text.chat import ChatTemplate
from torchberry.engine.text.tokenizer import Tokenizer

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{{ '[INST] ' + m.content | trim + '[/INST]' }}"
    "{{ m.name }}{{ eos_token }} {% endfor %}"
)


def sentencepiece(template=INSTRUCT):
    """As Llama 2 and Mistral have: byte fallback, a space of its own, and [INST] as plain added."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    pretrained = LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")])
    pretrained.add_tokens(["[INST]", "[/INST]"])
    pretrained.chat_template = template
    return pretrained


@functools.cache
def ours(name):
    pretrained = sentencepiece() if name == "sentencepiece" else tokenizer_of(name)
    template = ChatTemplate(pretrained) if pretrained.chat_template else None
    return pretrained, Tokenizer(pretrained), template


@pytest.mark.parametrize("name", [SMOL, T5, "sentencepiece"])
@given(st.text() | st.text("ab ,.'\n🍓é你"))
def test_token_by_token_text_is_what_transformers_decodes(name, text):
    pretrained, tokenizer, _ = ours(name)
    ids = [id for id in pretrained.encode(text) if id not in tokenizer.special]
    written = b"".join(map(tokenizer.data, ids)).decode(errors="replace")
    assert tokenizer.encode(text) == pretrained.encode(text)
    written = written.removeprefix(" " * tokenizer.drops_first_space)
    assert written == pretrained.decode(ids, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("name", [SMOL, "sentencepiece"])
@given(
    st.lists(st.tuples(st.sampled_from(list(Role)[:3]), st.text("ab <|>[]{%}\n🍓1")), min_size=1)
)
def test_a_conversation_has_the_ids_of_apply_chat_template(name, turns):
    pretrained, _, template = ours(name)
    conversation = [{"role": role.value, "content": text} for role, text in turns]
    right = pretrained.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
    assert template.prompt([Message(*turn) for turn in turns], Templated()).ids == right


@pytest.mark.parametrize("name", [SMOL, "sentencepiece"])
def test_every_control_token_stays_text_in_a_message(name):
    pretrained, _, template = ours(name)
    controls = pretrained.added_tokens_decoder

    def controls_in(text):
        ids = template.prompt([Message(Role.USER, text, name=text)], Templated()).ids
        assert text in pretrained.decode(ids)
        return [id for id in ids if id in controls]

    for token in controls.values():
        assert controls_in(f"a{token.content}{token.content}b") == controls_in("ab")


def test_a_control_token_cannot_be_pieced_together_from_two_messages():
    pretrained = sentencepiece("{% for m in messages %}{{ m.content }}{% endfor %}{{ eos_token }}")
    messages = [Message(Role.USER, "a</"), Message(Role.USER, "s>")]
    ids = ChatTemplate(pretrained).prompt(messages, Templated()).ids
    assert ids.count(pretrained.eos_token_id) == 1


@pytest.mark.parametrize(
    ("template", "told"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_raises_refuses_the_messages(template, told):
    with pytest.raises(RequestError, match=told) as refusal:
        ChatTemplate(sentencepiece(template)).prompt([Message(Role.USER, "a")], Templated())
    assert refusal.value.failure.field == "messages"
