"""The test kit: a real server, the real command line and real plugins, each in a scratch folder."""

from moorage.sdk.testing._live import LiveServer, install_plugin, run_cli, wait_until

__all__ = ["LiveServer", "install_plugin", "run_cli", "wait_until"]
