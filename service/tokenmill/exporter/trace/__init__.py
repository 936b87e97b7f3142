"""Turns transformers' own forward pass into a graph with placeholders."""
