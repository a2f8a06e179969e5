"""Builds the TLS contexts for clients and for pods, and reads the picker's certificates."""

import ssl
from pathlib import Path
from typing import NamedTuple

from ...config import ConfigError, Settings


class Pems(NamedTuple):
    key: bytes
    certificate: bytes
    authorities: bytes | None  # of clients' certificates


def for_clients(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    return _for_server(settings.tls_cert, settings.tls_key, "`tls_cert` and `tls_key`")


def hand_over(listening: ssl.SSLContext, renewed: ssl.SSLContext) -> None:
    """Have `renewed` take each new handshake. A listener's own context cannot be replaced."""
    listening.sni_callback = lambda connection, *_: setattr(connection, "context", renewed)


def for_picker(settings: Settings) -> Pems | None:
    """Check the files and return their content. gRPC would only say that it cannot listen."""
    certificate, key, ca = settings.picker_tls_cert, settings.picker_tls_key, settings.picker_ca
    if certificate is None:
        return None
    context = _for_server(certificate, key, "`picker_tls_cert` and `picker_tls_key`")
    _trust(context, ca, "picker_ca")
    try:
        authorities = ca.read_bytes() if ca else None
        return Pems((key or certificate).read_bytes(), certificate.read_bytes(), authorities)
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None


def for_pods(settings: Settings) -> ssl.SSLContext:
    """Return a context that trusts the system's authorities, and those in `pod_ca`."""
    context = ssl.create_default_context()
    _trust(context, settings.pod_ca, "pod_ca")
    return context


def _for_server(certificate: Path, key: Path | None, settings: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = [path for path in (certificate, key) if path]
    try:
        context.load_cert_chain(files[0], files[-1], password="")  # never prompt for one
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot load {' and '.join(map(str, files))}: {error}; {settings} "
            "must be a certificate and its unencrypted key, in PEM"
        ) from None
    return context


def _trust(context: ssl.SSLContext, authorities: Path | None, setting: str) -> None:
    try:
        if authorities:
            context.load_verify_locations(authorities)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{setting}: no PEM certificate in {authorities}: {error}") from None
