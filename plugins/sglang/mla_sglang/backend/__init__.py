"""What a worker imports once a flag names mla_core."""
