import json

import pytest


@pytest.fixture
def written(tmp_path):
    """Saves a config, and returns its path."""

    def write(config, name="config.json"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(config))
        return path

    return write
