"""The models on this machine: listing them, downloading more, and the options that each is loaded with."""
