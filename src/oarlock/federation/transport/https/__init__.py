"""HTTPS with mutual TLS."""
