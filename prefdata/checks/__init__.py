"""Check a prepared folder: its files, its structure, and the methods' own rules."""
