"""Builds the TLS contexts for clients and for pods."""

import ssl

from ...config import ConfigError, Settings


def for_clients(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = [path for path in (settings.tls_cert, settings.tls_key) if path]
    try:
        context.load_cert_chain(files[0], files[-1], password="")  # never prompt for one
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot load {' and '.join(map(str, files))}: {error}; `tls_cert` and `tls_key` "
            "must be a certificate and its unencrypted key, in PEM"
        ) from None
    return context


def for_pods(settings: Settings) -> ssl.SSLContext:
    """Return a context that trusts the system's authorities, and those in `pod_ca`."""
    context = ssl.create_default_context()
    try:
        if settings.pod_ca:
            context.load_verify_locations(settings.pod_ca)
    except (OSError, ValueError) as error:
        raise ConfigError(f"pod_ca: no PEM certificate in {settings.pod_ca}: {error}") from None
    return context
