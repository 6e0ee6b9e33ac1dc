"""Replaced embeddings and positions, on every runner."""

import numpy as np
import pytest
import torch

from tests.rigs.engine import Rig, completion, ids
from torchberry.api.embeddings import Replacement, SoftPrompt
from torchberry.api.errors import ErrorCode

RAW = {"temperature": 0, "min_tokens": 5, "max_tokens": 5, "logits": True}
POSITIONED = ["kernel", "torch", "gpt2"]


def logits_of(result):
    return np.stack([np.frombuffer(token.logits, "<f4") for token in result.choices[0].tokens])


@torch.no_grad()
def embedded(subject, tokens):
    return subject.reference.get_input_embeddings()(torch.tensor(tokens))


def packed(vectors):
    return vectors.numpy().tobytes()


def test_replaced_vectors_give_transformers_logits_for_inputs_embeds(subject):
    prompt = subject.prompt * 3
    torch.manual_seed(0)
    vectors = torch.randn_like(embedded(subject, prompt)) * embedded(subject, prompt).std()
    result = subject.complete(
        prompt,
        soft_prompts=[
            SoftPrompt(13, 19, packed(vectors[13:19])),
            SoftPrompt(0, 1, packed(vectors[0])),
        ],
        replace_embeddings=[Replacement(len(prompt) - 1, packed(vectors[-1]))],
        **RAW,
    )
    inputs = embedded(subject, prompt if subject.model.has_encoder else prompt + ids(result)[:-1])
    replaced = [0, *range(13, 19), len(prompt) - 1]
    inputs[replaced] = vectors[replaced]
    right = subject.logits(ids(result), prompt, inputs_embeds=inputs[None])
    np.testing.assert_allclose(logits_of(result), right, atol=1e-3)


def test_the_embeddings_of_real_tokens_equal_those_tokens(subject):
    soft = SoftPrompt(0, len(subject.prompt), packed(embedded(subject, subject.prompt)))
    result = subject.complete([5] * len(subject.prompt), soft_prompts=[soft], **RAW)
    np.testing.assert_allclose(logits_of(result), logits_of(subject.complete(**RAW)), atol=1e-4)


@pytest.mark.parametrize("subject", POSITIONED, indirect=True)
@pytest.mark.parametrize(("gaps", "offset"), [(True, None), (True, 2), (False, 300)])
def test_positions_give_transformers_logits(subject, gaps, offset):
    length = len(subject.prompt)
    positions = [7 * (index // 2) for index in range(length)] if gaps else list(range(length))
    result = subject.complete(position_ids=positions * gaps, generation_offset=offset, **RAW)
    first = positions[-1] + 1 if offset is None else offset
    position_ids = torch.tensor([[*positions, *range(first, first + 4)]])
    right = subject.logits(ids(result), position_ids=position_ids)
    np.testing.assert_allclose(logits_of(result), right, atol=1e-3)


@pytest.mark.parametrize("subject", POSITIONED, indirect=True)
def test_positions_stay_inside_the_model(subject):
    limit = subject.model.context_length
    assert (
        len(ids(subject.complete(generation_offset=limit - 3, min_tokens=3, max_tokens=None))) == 3
    )
    for fields, at_fault in [
        ({"generation_offset": limit - 3}, "max_tokens"),
        ({"generation_offset": limit}, "generation_offset"),
        ({"position_ids": [limit, 0]}, "position_ids"),
        ({"position_ids": [0, limit - 1]}, "position_ids"),
    ]:
        error = subject.complete([1, 2], **fields).error
        assert (error.code, error.field) == (ErrorCode.CONTEXT_LENGTH_EXCEEDED, at_fault)


@pytest.mark.parametrize("subject", ["mamba", "t5"], indirect=True)
def test_a_model_that_takes_no_positions_refuses_them(subject):
    assert subject.complete([1, 2], position_ids=[0, 5]).error.field == "position_ids"


@pytest.mark.parametrize("subject", [*POSITIONED, "t5", "bart"], indirect=True)
def test_the_prefix_cache_tells_vectors_positions_and_sources_apart(subject):
    prompt = list(range(40, 90))
    variants = [
        (prompt, {}),
        ([*prompt[:-1], 7], {}),
        *(
            (prompt, {"replace_embeddings": [Replacement(20, packed(embedded(subject, [id])))]})
            for id in (8, 9)
        ),
    ]
    if not subject.model.has_encoder:
        variants.append((prompt, {"position_ids": [*range(20), *range(60, 90)]}))
    alone = [logits_of(subject.complete(tokens, **fields, **RAW)) for tokens, fields in variants]
    rig, cached = Rig(subject.model), []
    for (tokens, fields), right in list(zip(variants, alone, strict=True)) * 2:
        (result,) = rig.run(completion(tokens, **fields, **RAW))
        np.testing.assert_allclose(logits_of(result), right, atol=1e-3)
        cached.append(result.usage.cached_tokens)
    assert cached == (
        [0] * 4 + [50] * 4 if subject.model.has_encoder else [0, 48, 16, 16, 16] + [48] * 5
    )
