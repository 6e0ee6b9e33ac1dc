import copy
import random
from functools import partial

import pytest
from graphql import Executor, parse

from torchberry.graphql_server.number_lists import build_executor
from torchberry.graphql_server.schema import executable

DOCUMENT = parse("query ($input: CompletionInput!, $ids: [Int!]!, $loose: [Int]) { __typename }")
ODD = [None, True, "7", 7.0, 7.5, 2**31, -(2**31), 2**53 + 1, 10**400, float("nan"), [7], {}]


def coerce(variables):
    return Executor.build(executable, DOCUMENT, raw_variable_values=variables)


def random_variables(rng):
    def numbers(kinds=(int,)):
        found = [rng.choice(kinds)(rng.uniform(-9, 9)) for _ in range(rng.choice([1, 16, 40]))]
        if rng.random() < 0.08:
            found[rng.randrange(len(found))] = rng.choice(ODD)
        return found

    def some(make):
        """GraphQL takes a lone value for a list of one."""
        return make() if rng.random() < 0.3 else [make() for _ in range(rng.randint(0, 3))]

    fields = {
        "tokens": numbers(),
        "stopTokens": some(numbers),
        "softPrompts": some(lambda: {"start": 0, "end": 1, "embeddings": numbers((int, float))}),
        "replaceEmbeddings": some(lambda: {"position": 0, "embedding": numbers((float,))}),
    }
    if rng.random() < 0.05:
        fields[rng.choice(["prompt", "unknown"])] = numbers()
    return {"input": fields, "ids": numbers(), "loose": numbers(), "unused": numbers()}


def shown(value):
    if isinstance(value, list):
        return [shown(each) for each in value]
    if fields := getattr(value, "__dict__", value if isinstance(value, dict) else None):
        return {name: shown(each) for name, each in fields.items()}
    return repr(value)


@pytest.mark.parametrize("seed", range(3))
def test_variables_come_out_as_graphql_core_alone_makes_them(seed):
    rng, emptied = random.Random(seed), 0
    for _ in range(200):
        variables = random_variables(rng)
        right = coerce(copy.deepcopy(variables))
        found = build_executor(partial(coerce, variables), DOCUMENT.definitions[0], variables)
        emptied += not variables["input"]["tokens"]
        if isinstance(right, list):
            assert [error.message for error in found] == [error.message for error in right]
        else:
            assert shown(found.variable_values.coerced) == shown(right.variable_values.coerced)
    assert emptied > 50
