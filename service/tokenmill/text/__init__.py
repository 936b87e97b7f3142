"""Text in and out: tokenizer, chat template, detokenizer and stop strings."""
