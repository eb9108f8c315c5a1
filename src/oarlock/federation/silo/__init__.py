"""A silo: it trains the global model on its own data, and sends back updates."""
