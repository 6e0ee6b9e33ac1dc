"""Embedding models and rerankers, with transformers' answers for them."""

import json

import torch
import transformers

from tests.rigs.models import folder_of, randomize, tokenizer_of

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "  Cats purr.\r\n",
    "Naïve café owners in 東京 sell [PAD] 🍰 [SEP] to tourists. " * 4,
    "New York City has over eight million people.",
    "Dogs bark.",
]


def save_encoder(folder, model_type="bert", modules=None, reranks=False, **changes):
    """A tiny random one. `modules` has the config of each, by its class's name."""
    sizes = {"hidden_size": 60, "num_attention_heads": 3, "num_hidden_layers": 2}
    sizes |= {"intermediate_size": 77, "max_position_embeddings": 130, "vocab_size": 30522}
    torch.manual_seed(0)
    options = sizes | {"pad_token_id": 0, "num_labels": 1} | changes
    config = transformers.AutoConfig.for_model(model_type, **options)
    loader = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    model = loader.from_config(config).eval()
    randomize(model)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.weight.data.normal_(1, 0.15)
    model.save_pretrained(folder)
    tokenizer_of(EMBEDDER).save_pretrained(folder)
    if not reranks:
        listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        for place, (name, own) in enumerate((modules or {"Pooling": MEAN}).items(), 1):
            listed.append(
                {"path": f"{place}_{name}", "type": f"sentence_transformers.models.{name}"}
            )
            (folder / listed[-1]["path"]).mkdir()
            (folder / listed[-1]["path"] / "config.json").write_text(json.dumps(own))
        (folder / "modules.json").write_text(json.dumps(listed))
    return model


MEAN = {"pooling_mode_mean_tokens": True}


@torch.no_grad()
def outputs_of(model, texts, query=None, max_length=None):
    """Each text alone: its tokens' states, or a reranker's logit."""
    cutting = {"truncation": bool(max_length), "max_length": max_length, "return_tensors": "pt"}
    for text in texts:
        parts = ([text],) if query is None else ([query], [text])
        inputs = dict(tokenizer_of(EMBEDDER)(*parts, **cutting))
        if not hasattr(model.config, "type_vocab_size"):
            del inputs["token_type_ids"]
        yield model(**inputs)[0][0]


def right_vectors(texts):
    """As the model's card computes them."""
    model = transformers.AutoModel.from_pretrained(folder_of(EMBEDDER))
    means = [states.mean(0) for states in outputs_of(model, texts, max_length=256)]
    return torch.nn.functional.normalize(torch.stack(means))


def right_scores(query, texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder_of(RERANKER))
    return torch.cat([*outputs_of(model, texts, query, max_length=512)])
