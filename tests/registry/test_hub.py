"""What is particular to the Hugging Face Hub, with the real client and a stand-in server."""

import json

import pytest
import yaml

from pipeline.errors import BadInput, EnvironmentFailure, TuneshipError
from pipeline.registry import NotPublished, check_access, promote, publish, pull, versions
from pipeline.registry.card import END, START, updated_card
from pipeline.registry.hub import Hub
from pipeline.registry.hub_index import INDEX
from pipeline.registry.hub_layout import conflicting_files
from tests.releases import release_in, release_with_draft_in

REPO, ADDRESS, WEIGHTS = "acme/bot", "hf://acme/bot", "bf16/model.safetensors"


@pytest.fixture(autouse=True)
def large_files(hub, monkeypatch):
    hub.use_lfs = True
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)


@pytest.fixture
def releases(tmp_path):
    return [release_in(tmp_path / f"r{seed}", seed) for seed in range(3)]


@pytest.fixture
def two_published(releases):
    for release in releases[:2]:
        publish(release.path, ADDRESS)


def problems():
    return {one.label: one.problem for one in versions(ADDRESS)[ADDRESS]}


def test_a_wrong_token_is_not_taken_for_an_empty_registry(two_published, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(BadInput, match="doesn't exist, or your token can't see it") as refusal:
        pull(f"{ADDRESS}@production", tmp_path / "out")
    assert not isinstance(refusal.value, NotPublished)


def test_a_hidden_repo_is_not_taken_for_an_empty_one(hub, releases, two_published, tmp_path):
    hub.hidden.add(REPO)
    commits = len(hub.commits[REPO])
    for attempt in (
        lambda: publish(releases[2].path, ADDRESS),
        lambda: versions(ADDRESS),
        lambda: pull(f"{ADDRESS}@production", tmp_path / "out"),
    ):
        with pytest.raises(BadInput, match="your token can't see it") as refusal:
            attempt()
        assert not isinstance(refusal.value, NotPublished)
    assert len(hub.commits[REPO]) == commits


def test_the_model_lies_at_the_top_and_other_artifacts_in_folders(hub, releases, tmp_path):
    release = release_with_draft_in(tmp_path / "release")
    reference = publish(release.path, ADDRESS).reference
    weights = {name: held for name, held in hub.files(REPO).items() if "safetensors" in name}
    assert weights == {
        "model.safetensors": (release.folder / WEIGHTS).read_bytes(),
        "eagle3/model.safetensors": b"eagle3",
        "lora-acme/model.safetensors": b"lora-acme",
    }
    assert "bf16 + eagle3 + lora-acme" in hub.files(REPO)["README.md"].decode().replace("\\", "")
    publish(releases[1].path, ADDRESS)
    assert not [name for name in hub.files(REPO) if "/" in name]
    assert pull(reference, tmp_path / "out").digest == release.digest


def test_files_that_would_load_in_the_releases_place_are_removed(hub, releases, caplog):
    loaded = ["adapter_config.json", "adapter_model.safetensors", "model.safetensors.index.json"]
    loaded += ["pytorch_model.bin", "tokenizer.model", "chat_template.jinja"]
    loaded += ["generation_config.json", "additional_chat_templates/tool_use.jinja"]
    loaded += ["original/consolidated.safetensors"]
    unrelated = [".gitattributes", "LICENSE", "training_args.bin", "eval_results.json", "train.py"]
    unrelated += ["last-checkpoint/adapter_config.json", "runs/events.out"]
    before = hub.edit(REPO, dict.fromkeys(loaded + unrelated, b"theirs"))
    publish(releases[0].path, ADDRESS)
    ours = {"config.json", "model.safetensors", "manifest.json", "README.md", INDEX}
    assert set(hub.files(REPO)) == ours | set(unrelated)
    assert all(name in caplog.text for name in loaded) and before in caplog.text
    assert set(loaded) < set(hub.at(REPO, before)["files"])


def test_a_folder_of_weights_holds_only_the_releases_files():
    present = ["awq/config.json", "awq/notes.txt", "config.json", "images/plot.png"]
    assert conflicting_files(present, ["awq/config.json"]) == ["awq/notes.txt", "config.json"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_users_readme_is_kept(hub, releases, line_end):
    header = "---\n# ours\nlicense: mit\ntags: [support]\n".replace("\n", line_end)
    text = "---\n\n# Our bot\n\nIt's naïve.\n".replace("\n", line_end)
    hub.edit(REPO, {"README.md": (header + text).encode()})
    publish(releases[0].path, ADDRESS)
    hub.edit(REPO, {"README.md": hub.files(REPO)["README.md"] + b"\nA later note.\n"})
    publish(releases[1].path, ADDRESS)
    card = hub.files(REPO)["README.md"].decode()
    assert card.startswith(header) and text in card and card.endswith("A later note.\n")
    assert card.count(START) == 1 and "bot@v2" in card and "bot@v1" not in card
    metadata = yaml.safe_load(card.split("---")[1])
    assert (metadata["tags"], metadata["pipeline_tag"]) == (["support"], "text-generation")


@pytest.mark.parametrize("readme", ["Plain.", f"{START}\nNo end.\n", "---\n{license: mit}\n---\n"])
def test_an_unusual_readme_loses_no_text(releases, readme):
    once = updated_card(readme, releases[0].manifest, "first")
    twice = updated_card(once, releases[0].manifest, "second")
    assert readme in twice and twice == once.replace("serve first", "serve second")


def test_a_readme_that_is_not_utf8_is_left_alone(hub, releases, caplog):
    hub.edit(REPO, {"README.md": b"caf\xe9"})
    publish(releases[0].path, ADDRESS)
    assert hub.files(REPO)["README.md"] == b"caf\xe9" and "not UTF-8" in caplog.text


def test_a_repo_written_by_0_1_opens_and_its_card_is_replaced(hub, releases, tmp_path):
    old = releases[0]
    card = updated_card("", old.manifest, f"{ADDRESS}@v1")
    unmarked = card.replace(f"{START}\n\n", "").replace(f"\n{END}\n", "")
    files = {path.name: path.read_bytes() for path in (old.folder / "bf16").iterdir()}
    entry = {"label": "v1", "digest": old.digest, "files": sorted(files)}
    index = {"format_version": 1, "versions": [entry], "aliases": {"production": "v1"}}
    files |= {"manifest.json": old.path.read_bytes(), INDEX: json.dumps(index).encode()}
    hub.commit(REPO, f"Publish v1 ({old.digest[:19]})", files | {"README.md": unmarked.encode()})
    publish(releases[1].path, ADDRESS)
    assert pull(f"{ADDRESS}@production", tmp_path / "out").digest == old.digest
    assert hub.files(REPO)["README.md"].decode() == card.replace("@v1", "@v2")
    assert json.loads(hub.files(REPO)[INDEX])["versions"][0] == entry


def test_the_storage_that_history_takes_is_reported(releases, caplog):
    publish(releases[0].path, ADDRESS)
    assert "quota" not in caplog.text
    publish(releases[1].path, ADDRESS)
    assert "stores 0.6 MB, of which 0.3 MB is in earlier commits" in caplog.text


@pytest.mark.parametrize("removal", ["deleted weights", "squashed history"])
def test_a_version_removed_from_history_blocks_no_other(
    hub, releases, two_published, tmp_path, removal
):
    if removal == "squashed history":
        hub.squash(REPO)
    else:
        del hub.large[releases[0].manifest.files[WEIGHTS].sha256]
    assert "history" in problems()["v1"] and problems()["v2"] is None
    with pytest.raises(TuneshipError, match="history"):
        promote(f"{ADDRESS}@v1", "production")
    promote(f"{ADDRESS}@v2", "production")
    assert pull(f"{ADDRESS}@production", tmp_path / "v2").digest == releases[1].digest
    again = publish(releases[0].path, ADDRESS).reference
    assert again == f"{ADDRESS}@v1" and pull(again, tmp_path / "v1").digest == releases[0].digest


def test_a_token_that_may_not_list_the_storage_still_pulls(hub, releases, two_published, tmp_path):
    hub.refused["lfs-files"] = 403
    assert pull(f"{ADDRESS}@v1", tmp_path / "out").digest == releases[0].digest


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("path", [WEIGHTS, "bf16/config.json"])
def test_damage_is_found_and_restored(hub, releases, two_published, tmp_path, number, path):
    release, label, name = releases[number - 1], f"v{number}", path.partition("/")[2]
    assert Hub(REPO).damaged_files(label, release.manifest.files) == []
    hub.commits[REPO][number]["files"][name] = bytes(release.manifest.files[path].size)
    assert Hub(REPO).damaged_files(label, release.manifest.files) == [path]
    assert publish(release.path, ADDRESS).reference == f"{ADDRESS}@{label}"
    for one in (1, 2):
        assert pull(f"{ADDRESS}@v{one}", tmp_path / f"v{one}").digest == releases[one - 1].digest
    assert hub.files(REPO)["model.safetensors"] == (releases[1].folder / WEIGHTS).read_bytes()


def test_large_files_are_checked_without_a_download(hub, releases, two_published, monkeypatch):
    registry, files = Hub(REPO), releases[0].manifest.files
    fetched, fetch = [], registry._fetch
    monkeypatch.setattr(
        registry, "_fetch", lambda *given: fetched.append(given[0]) or fetch(*given)
    )
    other = {WEIGHTS: releases[1].manifest.files[WEIGHTS]}
    assert registry.damaged_files("v1", files | other) == [WEIGHTS]
    assert "model.safetensors" not in fetched


def test_a_signature_is_replaced_and_changes_nothing_else(hub, two_published):
    registry, before = Hub(REPO), hub.files(REPO)
    assert registry.signature("v1") is None
    for signature in (b"first", b"second"):
        registry.store_signature("v1", signature)
        assert (registry.signature("v1"), registry.signature("v2")) == (signature, None)
    assert hub.files(REPO) == before | {"tuneship-signatures/v1.sig": b"second"}


def test_a_label_is_not_used_again_when_the_index_is_deleted(hub, releases, two_published):
    hub.edit(REPO, {INDEX: None})
    assert publish(releases[2].path, ADDRESS).reference == f"{ADDRESS}@v3"


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b'{"format_version": 1, "versions": []}', "aliases: Field required"),
        (b'{"format_version": 1, "versions": [{}], "aliases": {}}', "versions.0.label"),
        (b'{"format_version": 2}', "Upgrade"),
    ],
)
def test_a_malformed_index_is_a_clear_error(hub, index, cause):
    hub.edit(REPO, {INDEX: index})
    for read in (versions, lambda address: check_access(address, "bot")):
        with pytest.raises(BadInput, match=f"{INDEX} in {ADDRESS}.*{cause}"):
            read(ADDRESS)


def test_a_file_past_the_hubs_limit_is_refused_early(hub):
    with pytest.raises(BadInput, match=r"up to 500\.0 GB.*501\.0 GB"):
        Hub(REPO).check(501 * 10**9)
    assert not hub.commits


def test_a_refused_upload_is_an_environment_failure(hub, releases):
    hub.refused["lfs"] = 403
    with pytest.raises(EnvironmentFailure, match=r"model\.safetensors.*403"):
        publish(releases[0].path, ADDRESS)
    assert versions(ADDRESS) == {}
