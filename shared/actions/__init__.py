"""What an agent did: which calls change something, about what, and on whose word."""
