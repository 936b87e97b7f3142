"""The PagedAttention operator."""
