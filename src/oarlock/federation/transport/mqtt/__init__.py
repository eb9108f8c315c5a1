"""The wire for parties that cannot open a port: messages through an MQTT broker, large ones through S3."""
