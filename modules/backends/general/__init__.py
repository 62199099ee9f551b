"""The general path: models that run through other packages' code, for lack of a tuned forward."""
