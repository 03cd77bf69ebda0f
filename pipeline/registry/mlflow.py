"""The MLflow Model Registry. A release's files are the artifacts of one run."""

import json
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.manifest import MANIFEST, Release
from pipeline.registry.history import RecordedMove, next_move, parse_moves
from pipeline.registry.kind import Registry, Version, in_parallel, needs_extra
from pipeline.registry.mlflow_artifacts import FOLDER, RunArtifacts, store_errors
from pipeline.runtime.files import FileDigest, digest_file

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its seven take four minutes
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

try:
    from mlflow import (
        MlflowClient,
        MlflowException,
        get_registry_uri,
        get_tracking_uri,
        is_tracking_uri_set,
    )
    from mlflow.entities import ViewType
except ImportError:
    raise needs_extra("mlflow") from None

# It announces a wait of "up to 300 seconds" for every new version, which is ready at once.
logging.getLogger("mlflow.store.model_registry.abstract_store").setLevel(logging.WARNING)

EXPERIMENT, DATABRICKS_EXPERIMENT = "tuneship", "/Shared/tuneship"

DIGEST = "tuneship_digest"  # a tag of a run and of a model version
NUMBER = "tuneship_version"  # of a run: the model version that it became
RESTORED_RUN = "tuneship_run"  # of a model version whose own run is gone
MOVE = "tuneship_move_"  # with a random suffix, of a model version: an alias was moved to it
NUMBERED = "tuneship_numbered"  # of a model: its next version's number was never used

ABSENT = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")
PRESENT = ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS")

# Unity Catalog takes only a folder with this file, and only if it declares inputs and outputs.
MLMODEL = yaml.safe_dump(
    {
        "flavors": {"tuneship": {"manifest": MANIFEST}},
        "signature": {
            "inputs": json.dumps([{"type": "string", "name": "prompt"}]),
            "outputs": json.dumps([{"type": "string", "name": "text"}]),
        },
    }
).encode()


class Mlflow(Registry):
    failures = (OSError, MlflowException, ImportError)  # MLflow imports its backends on first use

    def __init__(self, name: str) -> None:
        if not is_tracking_uri_set():
            raise BadInput(f"mlflow://{name} needs the server's address in MLFLOW_TRACKING_URI.")
        self.name, self.address = name, f"mlflow://{name}"
        with self.explained():
            self.on_databricks = get_tracking_uri().partition(":")[0] == "databricks"
            self.in_unity_catalog = get_registry_uri().partition(":")[0] == "databricks-uc"
            if self.in_unity_catalog and not (name.count(".") == 2 and all(name.split("."))):
                raise BadInput(
                    f"Unity Catalog names a model in three parts, and {name} is not such a name. "
                    "Write mlflow://CATALOG.SCHEMA.MODEL, or set MLFLOW_REGISTRY_URI=databricks "
                    "for the workspace's own registry."
                )
            self.client = MlflowClient()

    def check(self, largest_file: int = 0) -> None:
        """MLflow states no limit on a file's size, so `largest_file` decides nothing."""
        experiment = self._experiment()
        self._model()
        run_id = self.client.create_run(experiment, run_name="tuneship access check").info.run_id
        try:
            artifacts, content = self._artifacts(run_id), uuid.uuid4().hex.encode()
            artifacts.write("check/probe", content)
            if artifacts.read("check/probe") != content:
                raise EnvironmentFailure(
                    f"{self.address}: the artifact store did not return a file just written to "
                    "it. Check the experiment's artifact location, and your right to list it."
                )
        finally:
            self.client.set_terminated(run_id)
            # A user who may publish may still lack the right to delete.
            _unless(("PERMISSION_DENIED",), self.client.delete_run, run_id)

    def versions(self) -> list[Version]:
        if not (model := _unless(ABSENT, self.client.get_registered_model, self.name)):
            return []
        releases = self._releases()
        return [
            Version(
                label=f"v{one.version}",
                digest=one.tags[DIGEST],
                aliases=sorted(a for a, to in model.aliases.items() if str(to) == str(one.version)),
                problem=problem,
            )
            for one, problem in zip(releases, in_parallel(self._problem, releases), strict=True)
        ]

    def add(self, release: Release) -> str:
        experiment = self._experiment()
        run = self._run_for(experiment, release.digest)
        self._skip_used_numbers(experiment, run)
        self._upload(run.run_id, release)
        with store_errors(self.address):  # Unity Catalog copies the files into its own storage
            created = self.client.create_model_version(
                self.name,
                f"{run.artifact_uri}/{FOLDER}",
                run.run_id,
                {DIGEST: release.digest},
                description=release.manifest.profiles[0].why,
            )
        # MLflow has no conditional create, so of two equal versions the later withdraws.
        equal = (one for one in self._releases() if one.tags[DIGEST] == release.digest)
        first = next((one for one in equal if not self._problem(one)), created)
        if str(first.version) != str(created.version):
            self.client.delete_model_version(self.name, created.version)
        self.client.set_tag(run.run_id, NUMBER, str(first.version))
        return f"v{first.version}"

    def download(self, label: str, path: str, to: Path) -> None:
        self._artifacts_of(label).download(f"{FOLDER}/{path}", to)

    def point(self, alias: str, label: str) -> None:
        """MLflow has no conditional write, so each move gets a tag of its own.

        The tag is the version's, because Unity Catalog allows few tags on one model.
        """
        earlier = self.moves()
        number = self.client.get_registered_model(self.name).aliases.get(alias)
        if (previous := f"v{number}" if number else None) == label:
            return
        self._set_alias(alias, label[1:])
        with self.recording(alias):
            move = next_move(earlier, alias, previous, label).model_dump_json()
            self.client.set_model_version_tag(self.name, label[1:], MOVE + uuid.uuid4().hex, move)

    def moves(self) -> list[RecordedMove]:
        tags = (tag for one in self._releases() for tag in one.tags.items())
        return parse_moves(value for key, value in tags if key.startswith(MOVE))

    def store_signature(self, label: str, signature: bytes) -> None:
        self._artifacts_of(label).write(self._signature_path(label), signature)

    def signature(self, label: str) -> bytes | None:
        return self._artifacts_of(label).read(self._signature_path(label))

    def damaged_files(self, label: str, files: Mapping[str, FileDigest]) -> list[str]:
        version = self.client.get_model_version(self.name, label[1:])
        if self._problem(version):
            return list(files)
        return self._artifacts(_run_id(version)).damaged(files)

    def restore(self, label: str, release: Release, paths: Sequence[str]) -> None:
        version = self.client.get_model_version(self.name, label[1:])
        if not self._problem(version):
            self._artifacts(_run_id(version)).upload(release, paths)
            return
        # A model version's run can't be changed, so a tag names the one that replaces it.
        run = self._run_for(self._experiment(), release.digest)
        self._upload(run.run_id, release)
        self.client.set_tag(run.run_id, NUMBER, label[1:])
        self.client.set_model_version_tag(self.name, label[1:], RESTORED_RUN, run.run_id)

    def _set_alias(self, alias: str, number: str) -> None:
        """Two first promotions may both insert the alias. The refused one then moves it."""
        try:
            self.client.set_registered_model_alias(self.name, alias, number)
        except MlflowException as error:
            if error.error_code != "BAD_REQUEST":
                raise
            self.client.set_registered_model_alias(self.name, alias, number)

    def _signature_path(self, label: str) -> str:
        """One run can be the source of several versions, even of different models."""
        return f"signatures/{self.name}-{label}.sig"

    def _artifacts(self, run_id: str) -> RunArtifacts:
        return RunArtifacts(self.client, run_id, self.address)

    def _artifacts_of(self, label: str) -> RunArtifacts:
        return self._artifacts(_run_id(self.client.get_model_version(self.name, label[1:])))

    def _experiment(self) -> str:
        """The id of the experiment that takes new runs, which is created if need be."""
        default = DATABRICKS_EXPERIMENT if self.on_databricks else EXPERIMENT
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or default
        if self.on_databricks and not name.startswith("/"):
            raise BadInput(
                f"MLFLOW_EXPERIMENT_NAME is {name!r}, and Databricks needs an absolute path in the "
                f"workspace, such as /Users/YOU/tuneship. Unset it to use {default}."
            )
        if not (experiment := self.client.get_experiment_by_name(name)):
            _unless(PRESENT, self.client.create_experiment, name)
            experiment = self.client.get_experiment_by_name(name)
        if not experiment or experiment.lifecycle_stage != "active":
            number = experiment.experiment_id if experiment else "ID"
            raise EnvironmentFailure(
                f"{self.address}: the experiment {name} is deleted, so it takes no runs. Run "
                f"`mlflow experiments restore --experiment-id {number}`, or name another in "
                "MLFLOW_EXPERIMENT_NAME."
            )
        return str(experiment.experiment_id)

    def _model(self) -> Any:
        """The registered model, which is created if need be."""
        if model := _unless(ABSENT, self.client.get_registered_model, self.name):
            return model
        _unless(PRESENT, self.client.create_registered_model, self.name)
        return self.client.get_registered_model(self.name)

    def _model_versions(self) -> list[Any]:
        found = _all_pages(self.client.search_model_versions, f"name = '{self.name}'")
        return sorted(found, key=lambda one: int(one.version))

    def _releases(self) -> list[Any]:
        """The model versions that tuneship published, oldest first."""
        found = [one for one in self._model_versions() if one.status == "READY"]
        if self.in_unity_catalog:  # its searches return no tags
            get = self.client.get_model_version
            found = [_unless(ABSENT, get, self.name, one.version) for one in found]
        return [one for one in found if one and DIGEST in one.tags]

    def _problem(self, version: Any) -> str | None:
        run_id = _run_id(version)
        if run_id and _unless((*ABSENT, "PERMISSION_DENIED"), self.client.get_run, run_id):
            return None
        return f"the run that held its files ({run_id or 'none'}) is gone, or you may not read it"

    def _run_for(self, experiment: str, digest: str) -> Any:
        """The run of an interrupted upload if there is one, and otherwise a new one."""
        query = f"tags.{DIGEST} = '{digest}' and attributes.run_name = '{self.name}'"
        if earlier := self.client.search_runs([experiment], query, max_results=1):
            return earlier[0].info
        return self.client.create_run(experiment, tags={DIGEST: digest}, run_name=self.name).info

    def _upload(self, run_id: str, release: Release) -> None:
        artifacts = self._artifacts(run_id)
        files = release.manifest.files | {MANIFEST: digest_file(release.path)}
        artifacts.upload(release, artifacts.damaged(files))
        if self.in_unity_catalog:
            artifacts.write(f"{FOLDER}/MLmodel", MLMODEL)
        for profile in release.manifest.profiles:
            metric = f"{profile.name}/{profile.measured.objective}"
            self.client.log_metric(run_id, metric, profile.measured.score.value)
        self.client.set_terminated(run_id)

    def _skip_used_numbers(self, experiment: str, run: Any) -> None:
        """Keep a model that was deleted and created again from reusing its labels.

        MLflow never reuses a deleted version's number, but a new model starts again at 1. The
        runs outlive the model and show how far it got. Empty versions use up those numbers.
        """
        query = f"attributes.run_name = '{self.name}'"
        runs = _all_pages(self.client.search_runs, [experiment], query, ViewType.ALL)
        published = [
            one.data.tags for one in runs if DIGEST in one.data.tags and one.info.end_time
        ]  # tuneship 0.1 put no number on its runs, so they are counted as well
        used = max(
            [len({tags[DIGEST] for tags in published})]
            + [int(tags[NUMBER]) for tags in published if tags.get(NUMBER, "").isdecimal()]
        )
        if NUMBERED in self._model().tags:
            return
        reached = max((int(one.version) for one in self._model_versions()), default=0)
        if reached < used:
            self._artifacts(run.run_id).write("placeholder/MLmodel", MLMODEL)
        while reached < used:
            source = f"{run.artifact_uri}/placeholder"
            with store_errors(self.address):
                reached = int(
                    self.client.create_model_version(self.name, source, run.run_id).version
                )
            _unless(
                ("PERMISSION_DENIED",), self.client.delete_model_version, self.name, str(reached)
            )
        # Two first publishers may both insert the tag, which the server refuses to the second.
        _unless(("BAD_REQUEST",), self.client.set_registered_model_tag, self.name, NUMBERED, "true")


def _run_id(version: Any) -> str:
    return str(version.tags.get(RESTORED_RUN) or version.run_id or "")


def _unless(codes: Sequence[str], call: Callable[..., Any], *arguments: Any) -> Any:
    """The call's result, or None if MLflow answers with one of these error codes."""
    try:
        return call(*arguments)
    except MlflowException as error:
        if error.error_code not in codes:
            raise
        return None


def _all_pages(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*arguments, max_results=1000, page_token=token)
        yield from page
        if not (token := page.token):
            return
