"""The Linear operator."""
