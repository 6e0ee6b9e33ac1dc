import pytest

from torchberry.api.embeddings import SoftPrompt
from torchberry.api.errors import ErrorCode, RequestError
from torchberry.gateway.soft_prompts import SoftPrompts


def store(prompts, model, data, caller="ann"):
    return prompts.resolve(caller, model, [SoftPrompt(0, 1, data)])[0].id


def code_of(prompts, model, *ids, caller="ann"):
    with pytest.raises(RequestError) as refusal:
        prompts.resolve(caller, model, [SoftPrompt(0, 1, id=id) for id in ids])
    return refusal.value.failure.code


def test_an_id_belongs_to_its_vectors_and_its_model_version():
    prompts = SoftPrompts()
    id = store(prompts, "a@1", b"1234")
    assert id == store(SoftPrompts(), "a@1", b"1234") != store(prompts, "a@2", b"1234")
    assert code_of(prompts, "a@2", id) == ErrorCode.SOFT_PROMPT_NOT_FOUND


def test_the_least_recently_used_is_forgotten():
    prompts = SoftPrompts(max_bytes=2600)
    first, second = (store(prompts, "a", bytes([n]) * 1000) for n in range(2))
    prompts.resolve("ann", "a", [SoftPrompt(0, 1, id=first)])
    store(prompts, "a", b"x" * 1000)
    assert prompts.resolve("ann", "a", [SoftPrompt(3, 4, id=first)]) == [
        SoftPrompt(3, 4, bytes(1000), first)
    ]
    assert code_of(prompts, "a", second) == ErrorCode.SOFT_PROMPT_NOT_FOUND


def test_ids_cannot_multiply_a_request_past_its_limit():
    prompts = SoftPrompts()
    assert (
        code_of(prompts, "a", *[store(prompts, "a", bytes(1 << 20))] * 5)
        == ErrorCode.BAD_USER_INPUT
    )


def test_a_caller_can_neither_use_nor_push_out_what_another_has_stored():
    prompts = SoftPrompts(max_bytes=4000)
    id = store(prompts, "a", bytes(1000))
    assert code_of(prompts, "a", id, caller="bob") == ErrorCode.SOFT_PROMPT_NOT_FOUND
    for n in range(20):
        store(prompts, "a", bytes([n]) * 1000, "bob")
    assert prompts.resolve("ann", "a", [SoftPrompt(0, 1, id=id)])[0].embeddings == bytes(1000)
