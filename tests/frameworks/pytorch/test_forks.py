"""PyTorch and scikit-learn in forked workers: of a warm template, and under `share_weights`."""

import os

import pytest
import torch

from tests.support.array_calls import lines, tensor
from tests.support.evaluating import events, from_each_instance, shared_model
from tests.support.repositories import write_model

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

# Each uses its library's threads in `initialize`, after which a plain fork would hang in its first parallel region.
USES_TORCH = (
    "import torch; torch.set_num_threads(2); torch.set_grad_enabled(False); self.torch = torch",
    "self.net = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.Flatten(2), torch.nn.Linear(62 * 62, 64))",
    "self.run = lambda: self.net(torch.ones(8, 3, 64, 64)).sum().item(); self.expected = self.run()",
    "self.net.share_memory()",
    "import tqdm; list(tqdm.tqdm(range(3)))",
)
USES_SKLEARN = (
    "from sklearn.ensemble import BaggingRegressor, HistGradientBoostingRegressor, RandomForestRegressor",
    "import threadpoolctl; threadpoolctl.threadpool_limits(2); rows = np.random.rand(300, 5)",
    "models = [HistGradientBoostingRegressor(max_iter=3), RandomForestRegressor(4, n_jobs=2)]",
    "models = [each.fit(rows, rows[:, 0]) for each in models]",
    "BaggingRegressor(n_estimators=2, n_jobs=2).fit(rows, rows[:, 0])",  # in joblib's processes
    "self.run = lambda: sum(each.predict(rows).sum() for each in models); self.expected = self.run()",
)
USES_TOKENIZERS = (
    "import tokenizers; os.environ['TOKENIZERS_PARALLELISM'] = 'true'",
    "tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({'a': 1, '?': 2}, '?'))",
    "self.run = lambda: sum(each.ids[0] for each in tokenizer.encode_batch(['a', 'b'] * 50))",
    "self.expected = self.run()",
)
NOISE = 'backend: "pytorch"' + tensor("input", "x", "FP32", [4]) + tensor("output", "y", "FP32", [4])


class Noise(torch.nn.Module):
    def forward(self, x):
        return torch.rand_like(x)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    shared_model(repository, "torch", "; ".join(USES_TORCH))
    shared_model(repository, "sklearn", "; ".join(USES_SKLEARN))
    shared_model(repository, "tokenizer", "; ".join(USES_TOKENIZERS))
    for name in ("noise1", "noise2"):
        torch.jit.save(torch.jit.script(Noise()), write_model(repository, name, NOISE, {}) / "1" / "model.pt")
    return repository


@pytest.fixture(scope="module")
def server(serve_for_module, repository):
    return serve_for_module(repository, env={**os.environ, "OMP_DISPLAY_ENV": "VERBOSE"})


@pytest.mark.parametrize("model", ["torch", "sklearn", "tokenizer"])
def test_a_model_that_has_used_its_thread_pools_runs_in_each_fork(server, repository, model):
    for result, expected in from_each_instance(server, model, "[self.run(), self.expected]").values():
        assert result == pytest.approx(expected, rel=1e-4)
    assert events(repository, model) == ["initialize"]


def test_forks_keep_pytorchs_settings_but_not_its_random_numbers(server):
    expression = "[self.torch.get_num_threads(), self.torch.is_grad_enabled(), self.torch.rand(1).item()]"
    threads, grad, numbers = map(set, zip(*from_each_instance(server, "torch", expression).values(), strict=True))
    assert (threads, grad, len(numbers)) == ({2}, {False}, 3)


def test_each_gnu_openmp_has_read_the_limit_on_spinning(server):
    """Each copy prints its settings as it loads: PyTorch's in a template and in a model, and scikit-learn's."""
    server.wait_for_log(r"(?s)(GOMP_SPINCOUNT = '3000'.*){3}")
    assert not lines(server, "GOMP_SPINCOUNT = '300000'")


def test_torchscript_models_share_pytorch_but_not_its_random_numbers(server):
    first, second = (server.infer(name, ("x", "FP32", [4], [0] * 4)).data("y") for name in ("noise1", "noise2"))
    assert first != second
    forks = [each for each in server.workers() if each.cmdline()[-1].startswith("noise")]
    assert [each.cmdline()[0] for each in forks] == ["despina-worker"] * 2
