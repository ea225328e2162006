"""The server's metrics: recorded once by whichever process sees them, and shown under each server's names."""
