"""Loaded models, validated requests and their event streams. Knows no HTTP."""
