"""A tiny twin of a pretrained GPT-2, made on the spot, so that the default tests need no Hub."""

import functools
import json
from pydoc_data.topics import topics

import torch

PRETRAINED = "distilbert/distilgpt2"
"""The real one, for tests marked `slow`."""


@functools.cache
def _vocabulary():
    from tokenizers import ByteLevelBPETokenizer

    bpe = ByteLevelBPETokenizer()
    # Each of these words becomes one token, as it is in GPT-2.
    numbers = ["one", "two", "three", "four", "five", "six", "seven"]
    texts = [topics["specialnames"], *(f"{word} {word}" for word in numbers * 1000)]
    bpe.train_from_iterator(texts, 600, special_tokens=["<|endoftext|>"], show_progress=False)
    learned = json.loads(bpe.to_str())["model"]
    return learned["vocab"], [tuple(pair) for pair in learned["merges"]]


def tiny_tokenizer():
    """GPT-2's kind of tokenizer, with 600 tokens."""
    from transformers import GPT2Tokenizer

    vocab, merges = _vocabulary()
    return GPT2Tokenizer(vocab=vocab, merges=merges)


def save_tiny_gpt2(folder, positions=32):
    """Write a model with random weights, and its tokenizer, for `from_pretrained` to load."""
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = tiny_tokenizer()
    config = GPT2Config(
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        n_layer=2,
        n_embd=8,
        n_head=2,
        n_positions=positions,
    )
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
