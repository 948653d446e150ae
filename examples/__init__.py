"""Run each from the root of a clone, as in `python -m examples.train_gpt`."""
