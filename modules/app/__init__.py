"""The program: its flags, its commands, and wiring the server together."""
