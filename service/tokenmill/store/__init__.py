"""Checkpoints' identities, and the folders that exports live in."""
