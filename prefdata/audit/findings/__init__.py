"""What a model would learn from the pairs in place of quality, and what mends that."""
