"""Opens a checkpoint: its config, weights, adapter and tokenizer."""
