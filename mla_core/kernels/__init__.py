"""Device code, and the launcher that starts it."""
