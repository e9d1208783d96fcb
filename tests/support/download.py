"""Fetches the pretrained model that some tests fine-tune, so that the tests need no network."""

from huggingface_hub import snapshot_download

if __name__ == "__main__":
    patterns = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*", "*.txt"]
    snapshot_download("distilbert/distilgpt2", allow_patterns=[*patterns, "vocab.json"])
