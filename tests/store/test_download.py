import errno
import json
import shutil
from threading import Barrier

import huggingface_hub
import pytest

from tests import tiny
from tests.store.mock_hub import MODEL
from tokenmill.errors import CheckpointError
from tokenmill.store.options import ExportOptions
from tokenmill.store.pinning import ExportRequest

WEIGHTS = "model.safetensors"


def pin(revision=None):
    return ExportRequest(MODEL, revision).pin(ExportOptions().resolved()).checkpoint


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shard(hub, model, folder):
    hub.push(contents(tiny.save_checkpoint(folder, model, max_shard_size="200KB")))
    return sorted(name for name in hub.files if name.endswith(".safetensors"))


def as_transformers_downloads(hub, *but):
    """File by file, by branch, with no listing."""
    for name in hub.files.keys() - set(but):
        huggingface_hub.hf_hub_download(MODEL, name)


def test_one_listing_gives_the_wanted_files_of_the_pinned_commit(hub):
    wanted = hub.files
    hub.push(wanted | {"pytorch_model.bin": b"pickle", "modeling.py": b"code"})
    source = pin()
    hub.push(wanted | {"config.json": b"{}"})
    assert contents(source.fetch()) == wanted
    assert [step for step, path in hub.requests if step == "list" or MODEL in path] == ["list"]


def test_shards_come_in_parallel(hub, model, tmp_path):
    shards = shard(hub, model, tmp_path / "sharded")
    all_asked = Barrier(len(shards), timeout=60)
    hub.before_get = lambda name: name in shards and all_asked.wait()
    assert contents(pin().fetch()) == hub.files
    assert len(shards) > 1


@pytest.mark.parametrize("fault", [500, "hang up", b"<html>Sign in</html>", b"[]", b'{"id": "acme/tiny"}'])
def test_a_failed_listing_is_one_line(hub, fault):
    hub.faults["list", None] = fault
    with pytest.raises(CheckpointError, match=r"^Cannot get acme/tiny.*Check the network.*folder\.$"):
        pin()


@pytest.mark.parametrize("name", [WEIGHTS, "chat_template.jinja"])
@pytest.mark.parametrize(
    ("step", "fault", "advice"),
    [
        ("HEAD", 500, "interrupted.*500.*Try again"),
        ("HEAD", "hang up", "interrupted.*Try again"),
        ("HEAD", "GatedRepo", "Accept its terms"),
        ("HEAD", "EntryNotFound", "does not serve it"),
        ("GET", 503, "interrupted.*503.*Try again"),
        ("GET", "cut", "interrupted.*Try again"),
        ("GET", b"short", "interrupted.*Try again"),
    ],
)
def test_a_failed_download_is_never_taken_for_whole_and_a_second_try_ends_it(hub, name, step, fault, advice):
    hub.faults[step, name] = fault
    with pytest.raises(CheckpointError, match=advice) as caught:
        pin().fetch()
    assert ("spelling" in str(caught.value), "\n" in str(caught.value)) == (False, False)

    hub.faults = {("list", None): 500}
    with pytest.raises(CheckpointError, match=r"Cannot get"):
        pin(hub.main)

    hub.faults.clear()
    assert contents(pin().fetch()) == hub.files
    assert hub.requests.count(("GET", "config.json")) == 1


def test_a_file_of_another_commit_is_refused(hub):
    source = pin()
    hub.push(hub.files)
    hub.faults["HEAD", WEIGHTS] = "other commit"
    with pytest.raises(CheckpointError, match=r"another model\.safetensors"):
        source.fetch()


def test_a_cached_file_that_was_cut_short_is_refused_offline_and_replaced_online(hub):
    (pin().fetch() / "tokenizer.json").write_bytes(b"{")
    hub.faults["list", None] = 500
    with pytest.raises(CheckpointError, match=r"lacks tokenizer\.json"):
        pin()
    hub.faults.clear()
    assert contents(pin().fetch()) == hub.files


def test_a_full_disk_is_not_blamed_on_the_network(hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub.file_download, "http_get", full)
    with pytest.raises(CheckpointError, match=r"No space left on device\. Set HF_HOME"):
        pin().fetch()


def test_a_whole_download_serves_offline_by_branch_and_by_commit(hub):
    del hub.files["generation_config.json"]
    online = pin()
    folder = online.fetch()
    hub.faults["list", None] = 500
    for offline in (pin(), pin(hub.main)):
        assert (offline.content, offline.files, offline.fetch()) == (hub.main, online.files, folder)


def test_another_tools_download_serves_offline_only_if_it_is_whole(hub, model, tmp_path):
    shard(hub, model, tmp_path / "sharded")
    hub.faults["list", None] = 500
    for name in hub.files.keys() - {"config.json"}:
        as_transformers_downloads(hub, name)
        with pytest.raises(CheckpointError, match=f"lacks {name}"):
            pin()
        shutil.rmtree(tmp_path / "hub")
    as_transformers_downloads(hub)
    assert contents(pin().fetch()) == hub.files


def test_a_file_that_the_hub_said_is_absent_is_not_missed_offline(hub):
    del hub.files["chat_template.jinja"]
    as_transformers_downloads(hub)
    with pytest.raises(huggingface_hub.errors.RemoteEntryNotFoundError):
        huggingface_hub.hf_hub_download(MODEL, "chat_template.jinja")
    hub.faults["list", None] = 500
    assert contents(pin().fetch()) == hub.files


def test_the_hub_librarys_own_listing_is_believed_offline(hub):
    del hub.files["chat_template.jinja"]
    hub.files["added_tokens.json"] = b"{}"
    tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in hub.files.items()]
    hub.tree = json.dumps(tree).encode()
    huggingface_hub.snapshot_download(MODEL, ignore_patterns="added_tokens.json")
    hub.faults["list", None] = 500
    with pytest.raises(CheckpointError, match=r"lacks added_tokens\.json"):
        pin()
    huggingface_hub.hf_hub_download(MODEL, "added_tokens.json")
    assert contents(pin().fetch()) == hub.files
