"""What is particular to MLflow, against a real server. Databricks' rules are injected around it."""

import sys
import uuid
from pathlib import Path

import pytest
from mlflow import MlflowClient, MlflowException
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from mlflow.protos.databricks_pb2 import BAD_REQUEST, RESOURCE_DOES_NOT_EXIST
from mlflow.store._unity_catalog.registry import rest_store as unity_catalog

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.registry import check_access, promote, publish, pull, versions
from pipeline.registry.mlflow import DIGEST, Mlflow
from tests.releases import release_in

WEIGHTS = "bf16/model.safetensors"


@pytest.fixture
def client(mlflow_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    return MlflowClient()


@pytest.fixture
def name(client):
    return f"bot-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def address(name):
    return f"mlflow://{name}"


@pytest.fixture
def releases(tmp_path):
    return [release_in(tmp_path / f"r{seed}", seed) for seed in range(3)]


@pytest.fixture
def experiment(client, name, monkeypatch):
    """Creates an experiment for this test alone, with its artifacts at a given place."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    return lambda location=None: client.create_experiment(name, location)


def zero_the_weights(client, run_id, tmp_path):
    (zeros := tmp_path / "model.safetensors").write_bytes(bytes(300_000))
    client.log_artifact(run_id, zeros, "release/bf16")


def test_the_check_writes_to_the_artifact_store(client, address, experiment, tmp_path):
    number = experiment((tmp_path / "store").as_uri())
    check_access(address, "bot")
    assert len(list(tmp_path.glob("store/*/artifacts/check/probe"))) == 1
    assert client.search_runs([number]) == []


def test_the_check_notices_a_store_that_takes_no_files(address, experiment, tmp_path):
    (tmp_path / "file").touch()
    experiment((tmp_path / "file" / "store").as_uri())
    with pytest.raises(EnvironmentFailure, match="Not a directory"):
        check_access(address, "bot")


def test_the_check_notices_a_store_that_loses_files(address, monkeypatch):
    monkeypatch.setattr(MlflowClient, "log_artifact", lambda *_: None)
    with pytest.raises(EnvironmentFailure, match="did not return a file just written"):
        check_access(address, "bot")


def test_a_missing_store_client_is_named(client, name, address, experiment, releases, monkeypatch):
    for module in ("boto3", "botocore"):
        monkeypatch.setitem(sys.modules, module, None)  # so that nothing can connect
    run = client.create_run(experiment("s3://bucket/models")).info
    client.create_registered_model(name)
    client.create_model_version(name, run.artifact_uri, run.run_id, {DIGEST: releases[0].digest})
    for action in (
        lambda: check_access(address, "bot"),
        lambda: publish(releases[1].path, address),
        lambda: pull(address, releases[0].folder.parent / "out"),
    ):
        with pytest.raises(EnvironmentFailure, match="Install boto3"):
            action()


def test_an_error_of_the_stores_own_client_is_explained(address, monkeypatch):
    class NoCredentialsError(Exception):
        pass

    def refuse(*_):
        raise NoCredentialsError("Unable to locate credentials")

    monkeypatch.setattr(MlflowClient, "log_artifact", refuse)
    with pytest.raises(EnvironmentFailure, match="Unable to locate credentials"):
        check_access(address, "bot")


def test_the_check_notices_a_deleted_experiment(client, address, experiment):
    client.delete_experiment(number := experiment())
    with pytest.raises(EnvironmentFailure, match=f"is deleted.*--experiment-id {number}"):
        check_access(address, "bot")


def test_a_label_is_never_used_twice(client, name, address, releases):
    assert publish(releases[0].path, address).reference == f"{address}@v1"
    client.delete_model_version(name, "1")
    assert publish(releases[1].path, address).reference == f"{address}@v2"
    client.delete_registered_model(name)
    assert publish(releases[2].path, address).reference == f"{address}@v3"
    assert [one.version for one in client.search_model_versions(f"name = '{name}'")] == ["3"]


@pytest.mark.parametrize("refusals", [1, 2])
def test_an_alias_that_another_promotion_just_created_is_moved(
    client, name, address, releases, monkeypatch, refusals
):
    set_alias, calls = MlflowClient.set_registered_model_alias, []

    def refuse(self, model, alias, version):
        calls.append(version)
        if len(calls) > refusals:
            return set_alias(self, model, alias, version)
        set_alias(self, model, alias, "1")
        raise MlflowException("UNIQUE constraint failed", BAD_REQUEST)

    for release in releases[:2]:
        publish(release.path, address)
    monkeypatch.setattr(MlflowClient, "set_registered_model_alias", refuse)
    if refusals == 1:
        promote(f"{address}@v2", "production")
        assert client.get_registered_model(name).aliases == {"production": "2"}
    else:
        with pytest.raises(EnvironmentFailure, match="UNIQUE"):
            promote(f"{address}@v2", "production")


def test_a_resumed_upload_replaces_a_wrong_file_of_the_right_size(
    client, name, address, experiment, releases, tmp_path
):
    run = client.create_run(experiment(), tags={DIGEST: releases[0].digest}, run_name=name).info
    zero_the_weights(client, run.run_id, tmp_path)
    publish(releases[0].path, address)
    assert client.get_model_version(name, "1").run_id == run.run_id
    assert pull(address, tmp_path / "out").digest == releases[0].digest


def test_damage_is_restored_and_signatures_are_kept(client, name, address, releases, tmp_path):
    release, registry = releases[0], Mlflow(name)
    publish(release.path, address)
    assert registry.signature("v1") is None
    registry.store_signature("v1", b"first")
    registry.store_signature("v1", b"second")
    zero_the_weights(client, client.get_model_version(name, "1").run_id, tmp_path)
    assert registry.damaged_files("v1", release.manifest.files) == [WEIGHTS]
    registry.restore("v1", release, [WEIGHTS])
    assert registry.damaged_files("v1", release.manifest.files) == []
    assert registry.signature("v1") == b"second"


def test_a_version_whose_run_is_gone_blocks_no_other_and_is_restored(
    client, name, address, releases, tmp_path, monkeypatch
):
    publish(releases[0].path, address)
    client.delete_run(gone := client.get_model_version(name, "1").run_id)
    get_run = MlflowClient.get_run

    def after_gc(self, run_id):
        if run_id == gone:
            raise MlflowException("No such run", RESOURCE_DOES_NOT_EXIST)
        return get_run(self, run_id)

    monkeypatch.setattr(MlflowClient, "get_run", after_gc)
    assert publish(releases[1].path, address).reference == f"{address}@v2"
    first, second = versions(address)[address]
    assert gone in first.problem and second.problem is None
    assert publish(releases[0].path, address).reference == f"{address}@v1"
    assert pull(f"{address}@v1", tmp_path / "out").digest == releases[0].digest


class DatabricksClient(MlflowClient):
    """The local server, with the rules of a Databricks workspace and of Unity Catalog."""

    def create_experiment(self, name):
        if not name.startswith("/"):
            raise MlflowException.invalid_parameter_value("Not an absolute path")
        return super().create_experiment(name)

    def search_model_versions(self, *arguments, **options):
        page = super().search_model_versions(*arguments, **options)
        page[:] = [ModelVersionSearch(one.name, one.version, 0, run_id=one.run_id) for one in page]
        return page

    def create_model_version(self, name, source, run_id, *arguments, **options):
        folder = self.download_artifacts(run_id, Path(source).name, self.scratch)
        # The real client's own checks, which read only the folder.
        unity_catalog.UcModelRegistryStore._validate_model_signature(None, folder)
        unity_catalog.get_feature_dependencies(folder)
        unity_catalog.get_model_version_dependencies(folder)
        return super().create_model_version(name, source, run_id, *arguments, **options)


@pytest.fixture
def databricks(client, monkeypatch, tmp_path):
    """Only tuneship is told that this is Databricks. The client keeps the local address."""
    monkeypatch.setattr(DatabricksClient, "scratch", str(tmp_path), raising=False)
    monkeypatch.setattr("pipeline.registry.mlflow.MlflowClient", DatabricksClient)
    monkeypatch.setattr("pipeline.registry.mlflow.get_tracking_uri", lambda: "databricks://team")
    monkeypatch.setattr("pipeline.registry.mlflow.get_registry_uri", lambda: "databricks-uc://team")


def test_a_release_goes_through_unity_catalog(databricks, client, name, releases, tmp_path):
    address = f"mlflow://main.models.{name}"
    check_access(address, "bot")
    promote(publish(releases[0].path, address).reference, "production")
    assert not publish(releases[0].path, address).new
    assert pull(f"{address}@production", tmp_path / "out").digest == releases[0].digest
    run = client.get_run(client.get_model_version(f"main.models.{name}", "1").run_id)
    assert client.get_experiment(run.info.experiment_id).name == "/Shared/tuneship"
    client.delete_registered_model(f"main.models.{name}")
    assert publish(releases[1].path, address).reference == f"{address}@v2"


def test_databricks_names_are_checked_early(databricks, client, name, address, monkeypatch):
    with pytest.raises(BadInput, match=r"CATALOG\.SCHEMA\.MODEL"):
        check_access(address, "bot")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "relative")
    with pytest.raises(BadInput, match=r"'relative'.*absolute path"):
        check_access(f"mlflow://main.models.{name}", "bot")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"/Users/ali/{name}")
    check_access(f"mlflow://main.models.{name}", "bot")
    assert client.get_experiment_by_name(f"/Users/ali/{name}")
