"""Weight formats: how a matrix is stored, and how a matmul unpacks it. registry.py lists them."""
