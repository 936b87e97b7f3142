"""Measures a graph against transformers."""
