"""What a model was loaded from, and how a later snapshot differs from that."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from despina.core.parameters import ROLLOUT_PARAMETERS, SHARE_WEIGHTS
from despina.core.rollout import RolloutConfig
from despina.engine.lifecycle.reconcile import Change
from despina.repository.agents.runner import AgentInputs, AgentRun
from despina.repository.config.faults import Report
from despina.repository.config.to_json import to_config
from despina.repository.definition import ConfigOptions, ModelDraft, draft_model, read_through_agents
from despina.repository.fingerprints import FolderSnapshot, files_of_version, is_model_source, take_snapshot
from despina.repository.layout import CONFIG_FILE, ModelDirectory
from despina.repository.overrides import LoadOverride
from despina.schema import ConfigMessage


@dataclass(frozen=True, eq=False)
class ModelSnapshot:
    """A model's config and the state of its files, as read at one moment. A reload compares two of them."""

    draft: ModelDraft
    files: FolderSnapshot  # empty where models never change
    override: LoadOverride | None
    read_at: float  # by the wall clock
    folder: Path  # the one that was read; its agents may have given the draft another

    @staticmethod
    def read(
        directory: ModelDirectory,
        override: LoadOverride | None,
        options: ConfigOptions,
        watch: bool,
        agents_for: Callable[[AgentInputs], AgentRun],
    ) -> "ModelSnapshot":
        """Reads a model's folder, through the repository agents that its config names. Raises ServingError."""
        now = time.time()
        files = take_snapshot(directory.path) if watch else {}  # first, so that a change meanwhile is seen next time

        def run_agents(message: ConfigMessage, report: Report) -> Path:
            others = {path: state for path, state in files.items() if path[0] not in (CONFIG_FILE, "configs")}
            return agents_for(AgentInputs(directory, to_config(message), others)).load()

        source, message, report = read_through_agents(directory, options, override and override.message, run_agents)
        return ModelSnapshot(draft_model(source, options, message, report), files, override, now, directory.path)

    @property
    def rollout(self) -> RolloutConfig | None:
        return RolloutConfig.from_parameters(self.draft.config.parameters)

    def change_since(self, earlier: "ModelSnapshot", version: int) -> Change:
        """Returns what it takes to bring `version` from the `earlier` snapshot to this one."""
        new, old = self.draft, earlier.draft
        if (new.path, new.environment) != (old.path, old.environment):
            return Change.RELOAD
        if files_of_version(self.files, version) != files_of_version(earlier.files, version):
            return Change.RELOAD
        now, before = new.config.json, old.config.json
        differing = {key for key in (*now, *before) if now.get(key) != before.get(key)}
        if not differing:
            return Change.NONE
        if _model_parameters(new) == _model_parameters(old):
            differing.discard("parameters")
        # What a model claims of the rate limiter's resources is settled at its load, and so are its forks.
        is_settled = new.config.is_rate_limited or old.config.is_rate_limited or new.config.switch(SHARE_WEIGHTS, False)
        changeable = {"version_policy"} if is_settled else {"version_policy", "instance_group"}
        return Change.IN_PLACE if differing <= changeable else Change.RELOAD

    def is_same_as(self, other: "ModelSnapshot") -> bool:
        versions = self.draft.versions
        return versions == other.draft.versions and all(self.change_since(other, v) is Change.NONE for v in versions)

    def is_outdated(
        self, directories: Sequence[ModelDirectory], override: LoadOverride | None, only_code: bool
    ) -> bool:
        """Returns whether a new snapshot would differ: in any file, or with `only_code` in its code or config."""
        if (override and override.message) != (self.override and self.override.message):
            return True
        if (override and override.folder) or [directory.path for directory in directories] != [self.folder]:
            return True
        now = take_snapshot(self.folder)
        differing = (name for name in (*now, *self.files) if now.get(name) != self.files.get(name))
        return any(not only_code or is_model_source(name) or name[-1].endswith(".pbtxt") for name in differing)


def _model_parameters(draft: ModelDraft) -> dict[str, str]:
    """Returns the parameters but for those of a rollout, which change no version."""
    return {key: value for key, value in draft.config.parameters.items() if key not in ROLLOUT_PARAMETERS}
