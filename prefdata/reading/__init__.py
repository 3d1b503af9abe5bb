"""From the rows of a piece to a table of pairs."""
