"""What test_clients.py tells the checks. They run in the clients' environments, not in ours."""

import json
import os
from types import SimpleNamespace

FACTS = SimpleNamespace(**json.loads(os.environ["FACTS"]))
GREEDY = {"model": FACTS.model, "prompt": FACTS.prompt, "temperature": 0, "max_tokens": 6}
HI = [{"role": "user", "content": "Hi"}]
ASK_WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
CITIES = ["Paris", "Rome"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": CITIES}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def differences_from_ours(*messages):
    """Between the client's descriptors, with all that they hold, and those of proto/."""
    from google.protobuf import descriptor_pb2, descriptor_pool, struct_pb2

    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
    for file in descriptor_pb2.FileDescriptorSet.FromString(bytes.fromhex(FACTS.descriptors)).file:
        pool.Add(file)

    def shape(field):
        repeated = field.is_repeated if hasattr(field, "is_repeated") else field.label == 3
        values = field.enum_type and [(each.name, each.number) for each in field.enum_type.values]
        return field.number, field.type, repeated, field.has_presence, values

    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name.get(field.name)
            if field.number < 1001 and (not other or shape(other) != shape(field)):
                yield field.full_name
            elif field.message_type and field.message_type.file is ours.file:
                yield from compare(field.message_type, other.message_type)

    return [
        name
        for message in messages
        for name in compare(
            pool.FindMessageTypeByName(message.DESCRIPTOR.full_name), message.DESCRIPTOR
        )
    ]
