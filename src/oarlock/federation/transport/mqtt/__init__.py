"""The transport for parties that cannot open a port: messages go through an MQTT broker, and large ones through S3."""
