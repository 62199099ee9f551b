"""What a sequence remembers of its tokens: a paged KV cache for attention, and states for recurrent models."""
