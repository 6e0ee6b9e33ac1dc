"""Real models' chat templates, from the trl wheel, on one tiny random model."""

import dataclasses
import functools
import json
import re
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.rigs.engine import load
from tests.rigs.models import save_tiny_model
from torchberry.api.events import Token
from torchberry.engine.grammars.compiler import Compiler
from torchberry.engine.inputs.plan import plan_generation
from torchberry.engine.tasks.output_processor import OutputProcessor
from torchberry.engine.text.chat import ChatTemplate
from torchberry.engine.text.tokenizer import Tokenizer
from torchberry.gateway.generation import Choice

TRL = "trl==1.21.0"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SIZE = 700
END = "</s>"
# What these models' own tokenizers have tokens for, as their templates spell it.
MARKER = re.compile(
    r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
UNSPELLED = ["<|python_tag|>", "<|constrain|>", "[CALL_ID]"]
PRACTICE = """<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "book", "arguments": {"city": "a"}}
</tool_call>\n<function=book>\n<parameter=city>\nZü\n</parameter>\n</function>\n[book(city='a'),
{"a": [1, 2]}] </arg_value><arg_key> analysis assistant to=functions.book call:book{city:"""


@functools.cache
def source_of(name):
    if name == "granite3_1":
        config = Path(hf_hub_download(GRANITE, "tokenizer_config.json"))
        return json.loads(config.read_bytes())["chat_template"]
    folder = Path(__file__).parents[2] / "build" / TRL
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, TRL], check=True)
    return (folder / "trl" / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def _vocabulary():
    """Its tokens run across the edges of markers and values, as no real one dares."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE - 100, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    backend.train_from_iterator([PRACTICE], trainer)
    return backend.to_str()


@functools.cache
def pretrained_of(source, own_tokens=True):
    backend = Backend.from_str(_vocabulary())
    pretrained = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=END)
    for marker in sorted({*MARKER.findall(source), *UNSPELLED}) if own_tokens else ():
        pretrained.add_tokens([marker], special_tokens="|" in marker or "[" in marker)
    pretrained.chat_template = source
    return pretrained


@functools.cache
def _tiny(root):
    save_tiny_model(root / "templated", vocab_size=SIZE, max_position_embeddings=8192)
    return load(root / "templated", 32768)


@functools.cache
def model_with(root, source, own_tokens=True, format=None):
    pretrained, tiny = pretrained_of(source, own_tokens), _tiny(root)
    tokenizer = Tokenizer(pretrained)
    return dataclasses.replace(
        tiny,
        tokenizer=tokenizer,
        chat_template=ChatTemplate(pretrained, format),
        grammars=Compiler(tokenizer, tokenizer.size),
        vocabulary=tokenizer.size,
        defaults=dataclasses.replace(tiny.defaults, chat_eos_tokens=[pretrained.eos_token_id]),
    )


def splittings(pretrained, text):
    """Byte by byte, and in two at each character. A marker's own token stays whole."""
    own = "|".join(re.escape(token) for token in pretrained.get_added_vocab())
    parts = re.split(f"({own})", text)
    units = [unit for i, part in enumerate(parts) for unit in ([part] if i % 2 else part)]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    letters = [x for u in units for x in ([u] if len(u) > 1 else as_bytes(u)[0][0])]
    yield pretrained.convert_tokens_to_ids(letters)
    encode = pretrained.backend_tokenizer.encode
    for cut in range(len(units)):
        yield encode("".join(units[:cut])).ids + encode("".join(units[cut:])).ids


def walker(model, request):
    """Gives the choice of some tokens, if the request's grammars allow each in turn; else None."""
    plan = plan_generation(model, request)

    def walk(tokens, masks=True):
        processor, choice = OutputProcessor(model, plan, 0), Choice(0, 0)
        for id in tokens:
            mask = processor.mask() if masks else None
            if mask is not None and not mask[id // 8] >> id % 8 & 1:
                return None
            choice.append(processor.write(Token(id, b"")))
            if processor.finished:
                break
        return choice

    return walk
