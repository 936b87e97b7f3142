"""Graph rewrites: patterns are fused, and placeholders become real operators."""
