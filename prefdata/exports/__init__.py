"""Hand prepared pairs to other trainers."""
