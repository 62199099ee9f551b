"""The samplers. Each is a function that changes the candidates in place, and `logits_processors.py` lists them."""
