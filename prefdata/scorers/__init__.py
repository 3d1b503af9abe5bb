"""What gives replies their scores: a function, a reward model or a judge."""
