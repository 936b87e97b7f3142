import shutil

from tests.server import Server


def names(server):
    return [model["id"] for model in server.http.get("/v1/models").json()["data"]]


def test_an_alias_leaves_alone_and_a_primary_name_takes_its_aliases(exported, tmp_path):
    shutil.copytree(exported(), tmp_path / "stored")
    with Server(tmp_path, "stored", "--served-model-name", "main", "--served-model-name", "other") as server:
        assert server.post("/v1/models/stored/load").status_code == 200
        assert names(server) == ["main", "other", "stored"]
        assert server.post("/v1/models/stored/unload").status_code == 200
        assert (names(server), server.complete(model="main")["model"]) == (["main", "other"], "main")
        assert "served as main" in server.http.delete("/v1/models/stored").text
        assert server.post("/v1/models/main/unload").status_code == 200
        assert (names(server), server.http.delete("/v1/models/stored").status_code) == ([], 200)


def test_a_served_folder_that_vanishes_harms_no_other_model(exported, tmp_path):
    for name in ("gone", "loaded", "deleted"):
        shutil.copytree(exported(), tmp_path / name)
    with Server(tmp_path, "gone") as server:
        shutil.rmtree(tmp_path / "gone")
        assert server.post("/v1/models/loaded/load").status_code == 200
        assert server.http.delete("/v1/models/deleted").status_code == 200
        assert server.complete(model="gone")["choices"]
        assert server.post("/v1/models/gone/unload").status_code == 200
