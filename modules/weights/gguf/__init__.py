"""GGUF files: their headers, the config that the metadata describes, and their tensors."""
