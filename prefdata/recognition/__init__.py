"""How to read a file, going by its first rows; or why it cannot be read."""
