"""Run a trained model on evaluation sets: `score` and `generate`."""
