"""Damaged folders, and folders of an earlier exporter."""

import shutil
from itertools import product

import pytest

from tests.server import Server, eventually, tokenmill
from tests.store.mock_hub import MODEL
from tokenmill.errors import CheckpointError, ExportError, ModelFolderError, TokenmillError
from tokenmill.exports import child, exporter
from tokenmill.exports.child import ChildRunner
from tokenmill.exports.exporter import Exporter
from tokenmill.local import LocalModel
from tokenmill.serving.locate import locate
from tokenmill.store.folders import Store
from tokenmill.store.manifest import EXPORTER_VERSION, MANIFEST, Manifest, StoredFile
from tokenmill.store.options import ExportOptions
from tokenmill.store.pinning import ExportRequest
from tokenmill.store.spec import own_spec

WEIGHTS = "model.onnx.data"
REAL_RUN = ChildRunner.run


def edit(path, change):
    """In place, as a failing disk would, so that hard links to the file change too."""
    path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "cut short": lambda folder: edit(folder / WEIGHTS, lambda data: data[:-1]),
    "altered": lambda folder: edit(folder / WEIGHTS, lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "file missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "manifest cut short": lambda folder: edit(folder / MANIFEST, lambda data: data[:100]),
    "manifest empty": lambda folder: edit(folder / MANIFEST, lambda data: b""),
}
# After these, only a name that the store chose shows that the folder is ours.
ANONYMOUS_DAMAGE = {
    "manifest missing": lambda folder: (folder / MANIFEST).unlink(),
    "manifest invalid": lambda folder: edit(
        folder / MANIFEST, lambda data: data.replace(b"origin", b"orifin")
    ),
}


@pytest.fixture
def made(exported, monkeypatch):
    """The jobs given to the child process, which is replaced by a copy of a finished export."""
    jobs = []

    def run(_, job, report):
        jobs.append(job)
        shutil.copytree(exported(), job.folder, dirs_exist_ok=True)
        pinned = {"identity": job.pinned.identity, "origin": job.pinned.origin}
        Manifest.read(job.folder).model_copy(update=pinned).write(job.folder)

    monkeypatch.setattr(ChildRunner, "run", run)
    monkeypatch.setattr(exporter, "_HUB_WAIT_SECONDS", 60)
    return jobs


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def quiet():
    return Exporter(1, lambda progress: None)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def by_earlier_exporter(folder):
    manifest = Manifest.read(folder)
    identity = manifest.identity.model_copy(update={"exporter": EXPORTER_VERSION - 1})
    manifest.model_copy(update={"identity": identity}).write(folder)
    return folder.rename(folder.with_name(Store(folder.parent).name_for(manifest.origin, identity)))


@pytest.mark.parametrize("damage", DAMAGE | ANONYMOUS_DAMAGE)
@pytest.mark.parametrize("source", ["folder", "branch", "commit"])
def test_a_start_repairs_the_stored_export_and_keeps_other_files(
    made, store, hub, checkpoint, source, damage
):
    request = ExportRequest(
        str(checkpoint) if source == "folder" else MODEL, hub.main if source == "commit" else None
    )
    folder = locate(request, store, quiet()).folder
    (folder / "notes.txt").write_text("Mine")
    before = contents(folder)
    (DAMAGE | ANONYMOUS_DAMAGE)[damage](folder)
    assert locate(request, store, quiet()).folder == folder
    assert (contents(folder), list(store.root.iterdir()), len(made)) == (before, [folder], 2)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("earlier", [False, True])
def test_the_errors_advice_repairs_a_folder_of_any_name(made, checkpoint, tmp_path, damage, earlier):
    request, folder = ExportRequest(str(checkpoint)), tmp_path / "mine"
    quiet().export(request, folder)
    before = contents(folder)
    if earlier:
        by_earlier_exporter(folder).rename(folder)
    DAMAGE[damage](folder)
    with pytest.raises(ModelFolderError, match=f"tokenmill export.* --output {folder}$"):
        LocalModel(folder)
    quiet().export(request, folder)
    assert contents(folder) == before


OTHERS = {
    **ANONYMOUS_DAMAGE,
    "later format": lambda folder: (folder / MANIFEST).write_text('{"format_version": 99}'),
    "only named like a manifest": lambda folder: [
        (folder / "model.onnx").unlink(),
        (folder / MANIFEST).write_text("# My notes"),
    ],
    "damaged, with other options": lambda folder: [
        edit(folder / MANIFEST, lambda data: data.replace(b'"int8"', b'"int4"')),
        DAMAGE["altered"](folder),
    ],
}


@pytest.mark.parametrize("other", OTHERS)
def test_what_is_not_clearly_this_export_is_never_replaced(made, checkpoint, tmp_path, other):
    request, folder = ExportRequest(str(checkpoint)), tmp_path / "mine"
    quiet().export(request, folder)
    OTHERS[other](folder)
    before = contents(folder)
    with pytest.raises(TokenmillError):
        quiet().export(request, folder)
    assert (contents(folder), len(made)) == (before, 1)


def test_a_sound_export_of_an_earlier_release_is_kept_without_an_error(made, checkpoint, tmp_path):
    request, folder = ExportRequest(str(checkpoint)), tmp_path / "mine"
    quiet().export(request, folder)
    by_earlier_exporter(folder).rename(folder)
    before = contents(folder)
    assert quiet().export(request, folder).folder == folder
    assert (contents(folder), len(made)) == (before, 1)


def test_files_that_appear_during_the_export_are_not_replaced(made, checkpoint, tmp_path, monkeypatch):
    folder, run = tmp_path / "mine", ChildRunner.run

    def run_beside_another_tool(*arguments):
        folder.mkdir()
        (folder / "model.onnx").write_bytes(b"Theirs")
        run(*arguments)

    monkeypatch.setattr(ChildRunner, "run", run_beside_another_tool)
    with pytest.raises(ExportError, match="already holds"):
        quiet().export(ExportRequest(str(checkpoint)), folder)
    assert contents(folder) == {"model.onnx": b"Theirs"}


def test_only_a_sound_twin_is_linked(made, store, checkpoint):
    request = ExportRequest(str(checkpoint))
    one, two = (quiet().stored(request, store, name).folder for name in ("one", "two"))
    assert len(made) == 1
    DAMAGE["altered"](one)
    three = quiet().stored(request, store, "three").folder
    (three / "notes.txt").touch()
    quiet().stored(request, store, "two")
    assert (len(made), (two / WEIGHTS).samefile(three / WEIGHTS)) == (2, True)
    assert (own_spec(two).folder, (two / "notes.txt").exists()) == (two, False)


@pytest.mark.parametrize("online", [True, False])
def test_a_normal_start_hashes_the_weights_once(made, store, hub, monkeypatch, online):
    for name in (None, "twin"):
        quiet().stored(ExportRequest(MODEL), store, name)
    hub.faults["list", None] = None if online else 500
    hashed, of = [], StoredFile.of
    monkeypatch.setattr(StoredFile, "of", lambda path: hashed.append(path.name) or of(path))
    locate(ExportRequest(MODEL), store, quiet())
    assert hashed.count(WEIGHTS) == 1


def test_offline_a_repair_needs_the_cached_checkpoint(made, store, hub):
    request = ExportRequest(MODEL)
    folder = locate(request, store, quiet()).folder
    DAMAGE["altered"](folder)
    hub.faults["list", None] = 500
    with pytest.raises(CheckpointError, match=r"is damaged, and its repair needs.*Check the network"):
        locate(request, store, quiet())
    made[0].pinned.checkpoint.fetch()
    assert locate(request, store, quiet()).folder == folder


@pytest.mark.parametrize(
    ("obstacle", "source"),
    [
        *product(["offline", "no torch", "read-only"], ["branch", "moved branch", "commit"]),
        *product(["no torch", "read-only"], ["folder"]),
    ],
)
def test_an_earlier_exporters_folder_is_served_until_a_new_one_can_be_made(
    made, store, hub, checkpoint, monkeypatch, obstacle, source
):
    request = ExportRequest(
        str(checkpoint) if source == "folder" else MODEL, hub.main if source == "commit" else None
    )
    earlier = by_earlier_exporter(locate(request, store, quiet()).folder)
    if source == "moved branch":
        hub.push(hub.files)

    def read_only(*_):
        raise OSError(30, "Read-only file system")

    with monkeypatch.context() as patch:
        if obstacle == "offline":
            patch.setitem(hub.faults, ("list", None), 500)
        elif obstacle == "no torch":
            patch.setattr(ChildRunner, "run", REAL_RUN)
            patch.setattr(child, "find_spec", lambda name: None)
        else:
            patch.setattr(exporter, "staging", read_only)
        assert locate(request, store, quiet()).folder == earlier
        with pytest.raises(TokenmillError, match=r"Cannot get|no torch|Read-only"):
            quiet().stored(request, store)
        with pytest.raises(TokenmillError):
            locate(ExportRequest(request.model, options=ExportOptions(precision="fp32")), store, quiet())

    current = locate(request, store, quiet()).folder
    assert Manifest.read(current).identity.exporter == EXPORTER_VERSION
    hub.faults["list", None] = 500
    assert (locate(request, store, quiet()).folder, own_spec(earlier).folder) == (current, earlier)


def test_the_commands_and_jobs_repair(exported, store, hub):
    """With the real child process, which downloads from the mock hub."""
    env, generate = {"TOKENMILL_MODELS_DIR": str(store.root)}, ("Hi", "--seed", 1, "--max-tokens", 5)
    request = ExportRequest(MODEL).pin(ExportOptions().resolved())
    folder = shutil.copytree(exported(), store.root / store.name_for(request.origin, request.identity))
    (folder / MANIFEST).unlink()
    result = tokenmill("generate", MODEL, *generate, env=env, check=True)
    assert "Repairing" in result.stderr
    assert result.stdout == tokenmill("generate", exported(), *generate, check=True).stdout

    copy = shutil.copytree(folder, store.root / "copy")
    DAMAGE["cut short"](folder)
    assert f"--output {folder}" in tokenmill("models", env=env, check=True).stderr
    tokenmill("export", MODEL, env=env, check=True)
    assert (folder / WEIGHTS).samefile(copy / WEIGHTS)

    DAMAGE["file missing"](copy)
    with Server(store.root) as server:
        id = server.post("/v1/exports", model=MODEL, name="copy", load=True).json()["id"]
        eventually(lambda: server.http.get(f"/v1/exports/{id}").json()["status"] not in ("queued", "running"))
        assert server.complete(model="copy")["choices"]
