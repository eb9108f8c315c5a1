"""How a silo's requests reach the coordinator: over HTTPS, MQTT or MPI."""
