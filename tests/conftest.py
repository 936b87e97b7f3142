import os
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from tests import tiny
from tests.server import Server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
for name in [name for name in os.environ if name.startswith("TOKENMILL_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def model():
    return tiny.make_model(max_position_embeddings=2048)


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("checkpoint"), model)


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory):
    """Gives the tiny model's export with some options, made once."""

    @cache
    def export(**options):
        short = {"max_context": 256} if options.get("layout") in ("static", "blocks") else {}
        return tiny.export_here(checkpoint, tmp_path_factory.mktemp("export") / "tiny", **options, **short)

    return export


@pytest.fixture(scope="session")
def server(exported, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store"), exported(), "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture(scope="session")
def real_store(tmp_path_factory):
    return tmp_path_factory.mktemp("real-store")


@pytest.fixture(scope="session")
def real_server(real_store):
    """The main job: a hub id, exported on first use."""
    with Server(real_store, Server.REAL_MODEL) as running:
        yield running
