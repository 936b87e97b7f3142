"""Draft tokens, which a step verifies along with the one that it has to compute."""
