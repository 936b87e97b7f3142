import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

from tests.store.mock_hub import MockHub


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """The tiny checkpoint on a mock hub, with an empty cache, for this process and its children."""
    with MockHub(checkpoint) as hub:
        for name, value in {"HF_HUB_CACHE": tmp_path / "hub", "HF_ASSETS_CACHE": tmp_path / "assets"}.items():
            monkeypatch.setattr(constants, name, str(value))
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        no_backoff = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        for module in (file_download, _http):
            monkeypatch.setattr(module, "time", no_backoff)
        yield hub
        huggingface_hub.close_session()
