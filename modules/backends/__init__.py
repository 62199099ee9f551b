"""Back ends turn token ids into logits. contract.py says how."""
