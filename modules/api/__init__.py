"""What programs call over the network, and the guard in front of every route."""
