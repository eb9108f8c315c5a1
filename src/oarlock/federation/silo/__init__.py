"""A silo: it trains on its own data, and sends updates."""
