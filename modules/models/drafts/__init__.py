"""The draft model that a model gets when none is named."""
