"""Exports as a server sees them: finding one, the child process that makes one, and jobs."""
