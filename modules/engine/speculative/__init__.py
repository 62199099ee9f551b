"""Speculative decoding: draft tokens, their verification, and the cost model that decides how many to try."""
