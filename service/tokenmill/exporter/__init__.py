"""Turns a checkpoint into a verified model folder. Imports torch, so it runs in a child process."""
