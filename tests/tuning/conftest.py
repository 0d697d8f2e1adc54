from tests.command.conftest import own_import_path, refusal

__all__ = ["own_import_path", "refusal"]
