"""Tiny embedders and cross-encoders with random weights, saved by their own libraries."""

import json
import string

import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["a cat", "", "The quick brown fox jumps over it.", "Zoë 猫", "a dog", "very long " * 40, " x ", "a.png"]

_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"vocab_size": 70, "max_position_embeddings": 66, "initializer_range": 0.3, "pad_token_id": 1}
_OWN = {"qwen3": {"num_key_value_heads": 1, "head_dim": 8}, "distilbert": {"hidden_dim": 32}}


def letter_tokenizer(**options):
    """Has a token for each letter, and tells upper case from lower."""
    letters = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "yes", "no", *string.ascii_letters, "."]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: id for id, each in enumerate(letters)}, [], unk_token="[UNK]")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    special = {"pad_token": "[PAD]", "sep_token": "[SEP]", "cls_token": "[CLS]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special, **{"model_max_length": 48} | options)


def save_backbone(folder, kind="bert", auto=transformers.AutoModel, tokenizer=None, **changes):
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(kind, **_SIZES | _OWN.get(kind, {}) | changes)).save_pretrained(
        folder
    )
    (tokenizer or letter_tokenizer()).save_pretrained(folder)
    return folder


def save_embedder(folder, *later, kind="bert", tokenizer=None, **options):
    first = modules.Transformer(str(save_backbone(folder, kind, tokenizer=tokenizer)))
    SentenceTransformer(modules=[first, *later], device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def save_classic(folder):
    """Writes the files of sentence-transformers 2, which most models on the Hub have."""
    save_backbone(folder)
    parts = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(parts.items())
    ]
    pooling = {"word_embedding_dimension": 16, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    settings = {"max_seq_length": 20, "do_lower_case": True}
    return write_files(
        folder, {"modules.json": listed, "1_Pooling/config.json": pooling, "sentence_bert_config.json": settings}
    )


def save_cross_encoder(folder, kind="bert", labels=1, **changes):
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    auto, tokenizer = transformers.AutoModelForSequenceClassification, letter_tokenizer(model_input_names=names)
    return save_backbone(folder, kind, auto, tokenizer, num_labels=labels, **changes)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder
