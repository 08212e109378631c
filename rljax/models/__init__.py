"""The decoder, LoRA, tokenizers, and Hugging Face import and export."""
