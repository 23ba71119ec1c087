"""The services' settings: one TOML file, then `COUCHSIDE_*` environment variables, then options."""

from couchside.settings.loading import DEFAULT_FILE, load_settings, table_of
from couchside.settings.schema import Archive, Destination, Peer, Settings, Tls
from couchside.settings.values import Address, check_ae_title

__all__ = [
    "DEFAULT_FILE",
    "Address",
    "Archive",
    "Destination",
    "Peer",
    "Settings",
    "Tls",
    "check_ae_title",
    "load_settings",
    "table_of",
]
