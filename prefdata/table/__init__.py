"""The table of pairs: its columns, its messages, and what can be counted of it."""
