"""Which warm templates the models of a repository need, and what those that are not running will take."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping

from despina.core.errors import ServingError
from despina.core.limits import MIB
from despina.engine.lifecycle.registry import ModelRecord
from despina.repository.backends.known import BUILT_IN, ONNX, PYTHON
from despina.repository.definition import ConfigOptions, ModelDraft, read_model
from despina.repository.layout import ModelDirectory
from despina.workers.process import WorkerLaunch
from despina.workers.templates.pool import TemplatePool, template_key

ON_DEMAND_LINGER_SECONDS = 600.0
_SAMPLED_MODELS = 16
# What a template is taken to need until it has been measured.
_LIGHT_BACKENDS = {BUILT_IN[ONNX].implementation, PYTHON}
_LIGHT_BYTES = 48 * MIB
_HEAVY_BYTES = 256 * MIB

Launches = Mapping[Hashable, WorkerLaunch]  # of templates, by their keys in the pool


class ModelTemplates:
    """The pool of templates as on-demand loading sees it. It remembers the size of each one that has ended."""

    def __init__(self, pool: TemplatePool, launches_of: Callable[[ModelDraft], list[WorkerLaunch]]) -> None:
        self.pool = pool
        self.sizes: dict[Hashable, int] = {}
        self._launches_of = launches_of

    def needed_by(self, draft: ModelDraft) -> Launches:
        return {key: launch for launch in self._launches_of(draft) if (key := template_key(launch))}

    def estimate(self, launches: Launches) -> tuple[int, int]:
        """Returns the least that starting those which are not running will take, and what it is likely to."""
        cold = [key for key in launches if key not in self.pool.templates]
        least = sum(self.sizes.get(key, 0) for key in cold)
        return least, least + sum(_guess(launches[key]) for key in cold if key not in self.sizes)

    def most_needed(self, directories: Iterable[ModelDirectory], options: ConfigOptions) -> Launches:
        """Reads the models' configs, and returns their templates, the most common first. Blocks."""
        needed: list[Launches] = []
        for directory in directories:
            with contextlib.suppress(ServingError, OSError):  # its own load reports that
                needed.append(self.needed_by(read_model(directory, options)))
        launches = {key: launch for each in needed for key, launch in each.items()}
        return {key: launches[key] for key, _ in Counter(key for each in needed for key in each).most_common()}


def sample_local_models(records: Iterable[ModelRecord]) -> list[ModelDirectory]:
    """Returns a few of the models that are neither loaded nor in an object store, spread evenly over their names."""
    local = [each for record in records if not record.versions for each in record.directories if not each.fetch]
    count = min(len(local), _SAMPLED_MODELS)
    return [local[number * len(local) // count] for number in range(count)]


def _guess(launch: WorkerLaunch) -> int:
    return _LIGHT_BYTES if _LIGHT_BACKENDS.issuperset(launch.preload or ()) else _HEAVY_BYTES
