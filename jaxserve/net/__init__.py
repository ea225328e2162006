"""The ports that a server listens on, and their TLS."""
