"""Continuous batching. A step reads: schedule, run, sample, emit."""
