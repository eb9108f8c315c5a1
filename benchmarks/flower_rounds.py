"""Flower's seconds a round with clients that do nothing: its server's FedAvg, over TLS on loopback.

federation_rounds.py runs it in Flower's environment. The last line printed is JSON.
"""

import argparse
import datetime
import itertools
import json
import multiprocessing
import os
import socket
import time

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# Flower reads these on import. Otherwise it would call its makers, and gRPC a proxy.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", no_grpc_proxy="localhost")

MOST_BYTES = 2**31 - 1


def self_signed():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return builder.sign(key, hashes.SHA256()).public_bytes(pem), secret


def site(port, certificate):
    from flwr.client import NumPyClient, start_client

    class Echo(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.2)
    start_client(
        server_address=f"localhost:{port}",
        client=Echo().to_client(),
        root_certificates=certificate,
        grpc_max_message_length=MOST_BYTES,
    )


def serve(port, certificate, key, options):
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerConfig, start_server, strategy

    random, ends = np.random.default_rng(0), []
    first = ndarrays_to_parameters([random.random(250_000, np.float32) for _ in range(options.tensors)])
    fedavg = strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=options.sites,
        min_available_clients=options.sites,
        accept_failures=False,
        initial_parameters=first,
        evaluate_fn=lambda *_: ends.append(time.perf_counter()),
    )
    start_server(
        server_address=f"127.0.0.1:{port}",
        config=ServerConfig(options.rounds),
        strategy=fedavg,
        certificates=(certificate, certificate, key),
        grpc_max_message_length=MOST_BYTES,
    )
    return [end - start for start, end in itertools.pairwise(ends)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"sites": 4, "tensors": 100, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, (certificate, key) = parser.parse_args(), self_signed()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sites = [
        multiprocessing.Process(target=site, args=(port, certificate), daemon=True)
        for _ in range(options.sites)
    ]
    for each in sites:
        each.start()
    seconds = serve(port, certificate, key, options)
    assert not any(each.exitcode for each in sites)
    print(json.dumps({"seconds": seconds}))
