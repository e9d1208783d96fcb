"""The gRPC server in the coordinator, through which other processes control a live run."""

import contextlib
import secrets
import socket
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from elastic.config import ControlConfig
from elastic.control import control_pb2, control_pb2_grpc
from elastic.control.endpoint import Endpoint, published
from elastic.control.service import WAITING_SAVES, Service, TokenCheck
from elastic.errors import ConfigError
from elastic.rundir.storage import Folder
from elastic.status import Controls
from elastic.util.addresses import is_loopback

SERVICE = control_pb2.DESCRIPTOR.services_by_name["Control"].full_name
_OPTIONS = [
    ("grpc.max_receive_message_length", 4096),
    ("grpc.so_reuseport", 0),  # else two runs on one port would each get some of the calls
]
_LAST_REPLIES_S = 1.0


@contextlib.contextmanager
def serve(controls: Controls, run: Folder, config: ControlConfig) -> Iterator[None]:
    """Serve `controls` during the block, unless `config.enabled` is false.

    Enter it only while holding the run's lease, since it writes into the run's folder.
    """
    if not config.enabled:
        yield
        return
    certificate, credentials = _tls(config)
    token = secrets.token_hex(32)
    threads = ThreadPoolExecutor(2 * WAITING_SAVES, thread_name_prefix="elastic-control")
    server = grpc.server(threads, interceptors=[TokenCheck(token)], options=_OPTIONS)
    control_pb2_grpc.add_ControlServicer_to_server(Service(controls), server)
    checks = health.HealthServicer()
    checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    address = _bind(server, config, credentials)
    server.start()
    try:
        endpoint = Endpoint(secrets.token_hex(8), address, socket.gethostname(), certificate)
        with published(run, endpoint, token):
            yield
    finally:
        checks.enter_graceful_shutdown()
        server.stop(_LAST_REPLIES_S).wait(2 * _LAST_REPLIES_S)
        threads.shutdown(wait=False, cancel_futures=True)


def _bind(
    server: grpc.Server, config: ControlConfig, credentials: grpc.ServerCredentials | None
) -> str:
    """Bind the server's port, and return the address that clients call."""
    host = config.host.strip("[]")
    everywhere = host in ("0.0.0.0", "::")
    host = f"[{host}]" if ":" in host else host
    wanted = f"{host}:{config.port}"
    try:
        if credentials:
            port = server.add_secure_port(wanted, credentials)
        else:
            port = server.add_insecure_port(wanted)
    except RuntimeError:
        raise ConfigError(
            f"The control service cannot listen on {wanted}. control.host must be an address of "
            "this machine, and control.port a free port (0 picks one)."
        ) from None
    return f"{socket.gethostname() if everywhere else host}:{port}"


def _tls(config: ControlConfig) -> tuple[str | None, grpc.ServerCredentials | None]:
    """The certificate chain to publish and the server's credentials, or two Nones without TLS."""
    if not config.tls_cert and not config.tls_key and is_loopback(config.host):
        return None, None
    if not config.tls_cert or not config.tls_key:
        raise ConfigError(
            f"The control service on {config.host!r} needs both control.tls_cert and "
            "control.tls_key. Only on loopback (control.host=127.0.0.1) can it do without both."
        )
    cert = Path(config.tls_cert).expanduser()
    key = Path(config.tls_key).expanduser()
    try:
        # gRPC would report a bad pair as a port that it cannot bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ConfigError(
            f"control.tls_cert ({cert}) and control.tls_key ({key}) must be a PEM certificate "
            f"and its unencrypted private key: {error}"
        ) from None
    # Only the certificates are published: the same file may hold the key.
    blocks = cert.read_text(errors="replace").split("-----BEGIN ")
    chain = "".join(f"-----BEGIN {block}" for block in blocks if block.startswith("CERTIFICATE-"))
    return chain, grpc.ssl_server_credentials([(key.read_bytes(), chain.encode())])
