import gc
import os
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import tiny
from tests.server import Server
from tokenmill.kernels.library import cache_folder
from tokenmill.runtime.session import use_threads

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
for name in [name for name in os.environ if name.startswith("TOKENMILL_")]:
    del os.environ[name]
# Tests run side by side, where spare threads would only spin against each other.
os.environ |= {"TOKENMILL_THREADS": "1", "OMP_NUM_THREADS": "1"}
os.environ["TOKENMILL_KERNEL_CACHE"] = str(cache_folder())  # Also for tests that change their home.
torch.set_num_threads(1)
use_threads(1)
gc.set_threshold(200_000, 50, 50)  # As in the exporter's own process.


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
    """Shared by the test processes of one run, which export into it once."""
    own = tmp_path_factory.getbasetemp()
    return (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "real-store"


@pytest.fixture(scope="session")
def real_server(real_store):
    """The main job: a hub id, exported on first use."""
    with Server(real_store, Server.REAL_MODEL) as running:
        yield running
