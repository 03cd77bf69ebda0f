"""Starts tuneship when a transformers Trainer, and so TRL too, has finished.

It needs only the trainer's own packages, so it can be copied beside a training script.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

log = logging.getLogger("tuneship")

ADAPTER_FOLDER = "tuneship-adapter"
# `read` returns when the pipe closes, which is when the training process is gone.
AFTER_EXIT = ("sh", "-c", 'read _; exec "$@"', "tuneship")
LAUNCHER_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "ACCELERATE_",
)
POST = """
import base64, os, sys, urllib.request as http
key, login = os.environ.get("PREFECT_API_KEY"), os.environ.get("PREFECT_API_AUTH_STRING")
headers = {"Content-Type": "application/json"}
if key or login:
    basic = login and "Basic " + base64.b64encode(login.encode()).decode()
    headers["Authorization"] = "Bearer " + key if key else basic
request = http.Request(sys.argv[1], sys.argv[2].encode(), headers)
print("Prefect answered", http.urlopen(request, timeout=60).status)
"""


class ShipCallback(TrainerCallback):  # type: ignore[misc]
    """Give `recipe` to run the command, or `deployment` to send its event to PREFECT_API_URL.

    Either starts only once the training process has exited, and so has freed the GPU. A failure
    here is logged, and never fails the training.
    """

    def __init__(
        self,
        recipe: str | os.PathLike[str] | None = None,
        *,
        deployment: str | None = None,
        command: Sequence[str] = ("tuneship",),
        arguments: Sequence[str] = (),
    ) -> None:
        if (recipe is None) == (deployment is None):
            raise ValueError("Give ShipCallback a recipe or a deployment, and not both.")
        self.recipe, self.deployment = str(Path(recipe).resolve()) if recipe else None, deployment
        self.command, self.arguments = list(command), list(arguments)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not state.is_world_process_zero:
            return
        try:
            self._hand_over(Path(args.output_dir).resolve(), _save(args, parts))
        except Exception:
            log.exception("tuneship was not started. The training is unaffected.")

    def _hand_over(self, output: Path, adapter: Path) -> None:
        if self.recipe:
            if not shutil.which(self.command[0]):
                raise FileNotFoundError(f"There is no command {self.command[0]}.")
            setting = f"adapters={json.dumps([str(adapter)], ensure_ascii=False)}"
            words = [*self.command, "run", self.recipe, "--set", setting, *self.arguments]
        else:
            url = os.environ["PREFECT_API_URL"].rstrip("/") + "/events"
            words = [
                sys.executable,
                "-I",
                "-c",
                POST,
                url,
                json.dumps([_event(str(self.deployment), adapter)]),
            ]
        env = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_VARIABLES)}
        reading, _held_until_exit = os.pipe()
        with (output / "tuneship.log").open("ab") as file:
            subprocess.Popen(
                [*AFTER_EXIT, *words],
                stdin=reading,
                stdout=file,
                stderr=file,
                env=env,
                start_new_session=True,
            )
        os.close(reading)
        log.warning("tuneship starts when this process exits. Its output goes to %s.", file.name)


def _save(args: Any, parts: dict[str, Any]) -> Path:
    output = Path(args.output_dir).resolve()
    if getattr(args, "deepspeed", None) or getattr(args, "fsdp", None):
        return output  # sharded weights need every rank to save, which the script's save_model does
    folder = output / ADAPTER_FOLDER
    parts["model"].save_pretrained(folder)
    if tokenizer := parts.get("processing_class") or parts.get("tokenizer"):
        tokenizer.save_pretrained(folder)
    return folder


def _event(deployment: str, adapter: Path) -> dict[str, Any]:
    return {
        "id": str(uuid.uuid4()),
        "occurred": datetime.now().astimezone().isoformat(),
        "event": "tuneship.training.finished",
        "resource": {"prefect.resource.id": f"tuneship.recipe.{deployment.rpartition('/')[2]}"},
        "payload": {"adapter": str(adapter)},
    }
