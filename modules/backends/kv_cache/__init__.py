"""What a sequence remembers of its tokens: a paged KV cache, recurrent states, and snapshots of both."""
