"""The MLflow Model Registry. A release's files are the artifacts of one run."""

import os
import shutil
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline import progress
from pipeline.errors import BadInput
from pipeline.manifest import MANIFEST, Release
from pipeline.registry.kind import Registry, Version, needs_extra

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its seven take four minutes
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

try:
    from mlflow import MlflowClient, MlflowException, is_tracking_uri_set
except ImportError:
    raise needs_extra("mlflow") from None

EXPERIMENT, FOLDER, DIGEST = "tuneship", "release", "tuneship_digest"


class Mlflow(Registry):
    failures = (OSError, MlflowException)

    def __init__(self, name: str) -> None:
        if not is_tracking_uri_set():
            raise BadInput(f"mlflow://{name} needs the server's address in MLFLOW_TRACKING_URI.")
        self.name, self.address = name, f"mlflow://{name}"
        with self.explained():
            self.client = MlflowClient()

    def _create(self, create: Any, name: str) -> None:
        try:
            create(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise

    def check(self) -> None:
        self._create(self.client.create_experiment, EXPERIMENT)
        self._create(self.client.create_registered_model, self.name)

    def versions(self) -> list[Version]:
        found, page = [], None
        while page is None or page.token:
            page = self.client.search_model_versions(
                f"name = '{self.name}'", 1000, page_token=page and page.token
            )
            found += [one for one in page if DIGEST in one.tags]
        aliases = self.client.get_registered_model(self.name).aliases if found else {}
        return [
            Version(
                label=f"v{one.version}",
                digest=one.tags[DIGEST],
                aliases=sorted(
                    alias for alias in aliases if str(aliases[alias]) == str(one.version)
                ),
            )
            for one in sorted(found, key=lambda one: int(one.version))
        ]

    def _run_for(self, digest: str) -> Any:
        """That of an interrupted upload, if there is one."""
        experiment = self.client.get_experiment_by_name(EXPERIMENT).experiment_id
        earlier = self.client.search_runs(
            [experiment], f"tags.{DIGEST} = '{digest}'", max_results=1
        )
        return (
            earlier
            or [self.client.create_run(experiment, tags={DIGEST: digest}, run_name=self.name)]
        )[0].info

    def add(self, release: Release) -> str:
        self.check()
        run, manifest = self._run_for(release.digest), release.manifest
        there = {
            file.path: file.file_size
            for name in manifest.weights
            for file in self.client.list_artifacts(run.run_id, f"{FOLDER}/{name}")
        }
        for path, file in progress.track(manifest.files.items(), "files"):
            if there.get(f"{FOLDER}/{path}") != file.size:
                self.client.log_artifact(
                    run.run_id, release.folder / path, f"{FOLDER}/{PurePosixPath(path).parent}"
                )
        self.client.log_text(
            run.run_id, release.path.read_text(encoding="utf-8"), f"{FOLDER}/{MANIFEST}"
        )
        for profile in manifest.profiles:
            self.client.log_metric(
                run.run_id,
                f"{profile.name}/{profile.measured.objective}",
                profile.measured.score.value,
            )
        self.client.set_terminated(run.run_id)
        version = self.client.create_model_version(
            self.name,
            f"{run.artifact_uri}/{FOLDER}",
            run.run_id,
            {DIGEST: release.digest},
            description=manifest.profiles[0].why,
        )
        # MLflow has no conditional create, so of two equal versions the later withdraws.
        first = next(one.label for one in self.versions() if one.digest == release.digest)
        if first != f"v{version.version}":
            self.client.delete_model_version(self.name, version.version)
        return first

    def download(self, label: str, path: str, to: Path) -> None:
        run = self.client.get_model_version(self.name, label[1:]).run_id
        with tempfile.TemporaryDirectory(dir=to.parent) as scratch:
            shutil.move(self.client.download_artifacts(run, f"{FOLDER}/{path}", scratch), to)

    def point(self, alias: str, label: str) -> None:
        self.client.set_registered_model_alias(self.name, alias, label[1:])
