from tests.cli.conftest import audit, command, explain

__all__ = ["audit", "command", "explain"]
