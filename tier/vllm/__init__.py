"""The tier's connector for vLLM."""

from .release import differences, idle_connector, is_newer

__all__ = ["KvfoldConnector"]


def connector_class() -> type:
    """Return the connector, or one that does nothing if a newer vLLM differs in what it uses."""
    try:
        from .connector import KvfoldConnector

        found = list(differences(KvfoldConnector)) if is_newer() else []
    except Exception as error:
        if not is_newer():
            raise
        found = [repr(error)]
    return idle_connector("; ".join(found)) if found else KvfoldConnector


KvfoldConnector = connector_class()
