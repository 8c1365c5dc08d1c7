"""A training loop's precision settings change no result, and are left as they were."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eigenspan
from eigenspan._backends import get_backend

from ..reference import assert_exact, generate_gaussian, generate_power_law
from .interrupts import interrupt_at_each_line

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

nn, flags = eigenspan.nn, torch.backends

pytestmark = pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda")

SWITCHES = (flags, flags.cudnn, flags.mkldnn, flags.cuda.matmul, flags.mkldnn.matmul)


def bind_setter(owner, name, value):
    return lambda: setattr(owner, name, value)


WAYS = {
    "default": lambda: None,
    "allow_tf32": bind_setter(flags.cuda.matmul, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "all tf32": bind_setter(flags, "fp32_precision", "tf32"),
    "all bf16": bind_setter(flags, "fp32_precision", "bf16"),
    "cuda tf32": bind_setter(flags.cudnn, "fp32_precision", "tf32"),
    "cuda matmul tf32": bind_setter(flags.cuda.matmul, "fp32_precision", "tf32"),
    "cpu matmul bf16": bind_setter(flags.mkldnn.matmul, "fp32_precision", "bf16"),
    "float16 sums": bind_setter(flags.cuda.matmul, "allow_fp16_accumulation", True),
}


def reset():
    torch.set_float32_matmul_precision("highest")
    flags.cuda.matmul.allow_fp16_accumulation = False
    for switch in SWITCHES:
        switch.fp32_precision = "none"


def read_settings():
    """All that a user can read. The old interface raises once the new one has been used."""
    actual = [switch.fp32_precision for switch in SWITCHES]
    for read in (torch.get_float32_matmul_precision, lambda: flags.cuda.matmul.allow_tf32):
        try:
            actual.append(read())
        except RuntimeError:
            actual.append("raises")
    return [*actual, flags.cuda.matmul.allow_fp16_accumulation]


@pytest.fixture(autouse=True)
def defaults():
    reset()
    yield
    reset()


@pytest.fixture(params=WAYS)
def way(request):
    WAYS[request.param]()
    return WAYS[request.param]


@pytest.fixture
def x(backend):
    return backend.array((generate_power_law(600, 64) + 10).astype(np.float32))


class Products(TorchDispatchMode):
    """Notes the products that a setting could lower, since few CPUs would act on it."""

    def __init__(self):
        super().__init__()
        self.lowered = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"):
            switch = flags.cuda.matmul if args[1].is_cuda else flags.mkldnn.matmul
            if args[1].dtype == torch.float32 and switch.fp32_precision not in ("none", "ieee"):
                self.lowered.append(name)
        return operation(*args, **(kwargs or {}))


def compute_all_results(x):
    """A result from each entry point."""
    pca = eigenspan.PCA(5).fit(x)
    module, stream = nn.PCA(5, whiten=True).fit(x), nn.PCA(5).partial_fit(x[:9]).partial_fit(x[9:])
    rows = x.clone().requires_grad_()
    batched = nn.pca(rows, 5)
    return [
        *(pca.components_, pca.explained_variance_, pca.transform(x), pca.score_samples(x)),
        *(pca.inverse_transform(x[:, :5]), pca.get_covariance(), *pca.as_affine()),
        *(eigenspan.covariance(x), eigenspan.Moments.of(x).covariance()),
        *(module(x), module.inverse(x[:, :5]), module.to_linear().bias, stream(x)),
        *(*batched, *torch.autograd.grad(batched.scores.abs().sum(), rows)),
    ]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_product_monitor_detects_reduced_precision(x):
    torch.set_float32_matmul_precision("medium")
    with Products() as products:
        x.T @ x
    assert products.lowered == ["mm"]


def test_no_setting_changes_a_result(x, way, force_solver):
    force_solver("covariance")
    before = read_settings()
    with Products() as products:
        actual = compute_all_results(x)
    assert (products.lowered, read_settings()) == ([], before)
    assert_exact(eigenspan.PCA(5).fit(x), x)
    reset()
    with Products():
        assert_same_bits(actual, compute_all_results(x))


@pytest.mark.parametrize("path", ["covariance", "gram", "matrix_free"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_solver_and_dtype_is_exact_in_a_training_loop(x, force_solver, path, dtype):
    force_solver(path)
    torch.set_float32_matmul_precision("medium")
    flags.cuda.matmul.allow_fp16_accumulation = True
    with torch.autocast(x.device.type), Products() as products:
        module = nn.PCA(5).fit(x.to(dtype))
    assert not products.lowered
    assert_exact(module.to_estimator(), x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_nothing(x, dtype, solver):
    with torch.autocast(x.device.type, dtype):
        actual = compute_all_results(x)
        assert (x.T @ x).dtype == dtype
    assert_same_bits(actual, compute_all_results(x))


def test_a_compiled_forward_is_not_lowered(x):
    torch.compiler.reset()
    module, dtypes = nn.PCA(5).fit(x), []

    def compiler(graph, inputs):
        products = (node for node in graph.graph.nodes if "linear" in str(node.target))
        dtypes.extend(node.meta["example_value"].dtype for node in products)
        return graph

    torch.set_float32_matmul_precision("medium")
    scores = torch.compile(module, backend=compiler, fullgraph=True)(x)
    assert dtypes == [torch.float64]
    torch.testing.assert_close(scores, module(x))


def test_settings_return_after_an_error(x, way):
    before = read_settings()
    x[3, 1] = torch.nan
    with torch.autocast(x.device.type):
        for call in (eigenspan.PCA(2).fit, nn.PCA(2).partial_fit, nn.pca):
            with pytest.raises(ValueError, match="row 3, column 1"):
                call(x)
            assert torch.is_autocast_enabled(x.device.type)
            assert read_settings() == before


@pytest.mark.parametrize("later", ["ieee", "tf32"])
def test_inherited_settings_stay_inherited(x, way, later):
    """After a fit, a wider switch must reach the same narrower ones as it would have without."""
    flags.fp32_precision = later
    expected = read_settings()
    reset()
    way()
    eigenspan.PCA(2).fit(x)
    flags.fp32_precision = later
    assert read_settings() == expected


@contextlib.contextmanager
def fit_in_another_thread(x):
    """Holds the full-precision setting until the block ends, or the yielded function is called."""
    entered, released = threading.Event(), threading.Event()

    def hold_setting():
        with Products() as products:
            entered.set()
            assert released.wait(30)
            x.T @ x
        return products.lowered

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(get_backend(x).run_in_full_precision, hold_setting)
        assert entered.wait(30)
        try:
            yield lambda: (released.set(), future.result())
        finally:
            released.set()
        assert future.result() == []


def test_scopes_that_overlap_in_two_threads(x, way):
    before = read_settings()
    with contextlib.ExitStack() as stack:
        get_backend(x).run_in_full_precision(stack.enter_context, fit_in_another_thread(x))
    assert read_settings() == before


def test_a_forward_stays_exact_when_another_thread_ends_its_fit(x, monkeypatch):
    """While that fit runs, the switches read as if the user had never set them."""
    torch.set_float32_matmul_precision("medium")
    module, linear = nn.PCA(5).fit(x), nn.affine.linear
    with fit_in_another_thread(x) as end_fit, Products() as products:
        monkeypatch.setattr(nn.affine, "linear", lambda *a: (end_fit(), linear(*a))[1])
        module(x)
    assert not products.lowered


@pytest.mark.backends("torch")
def test_settings_return_after_an_interrupt_at_any_line(x, way):
    before = read_settings()
    for _ in interrupt_at_each_line(lambda: get_backend(x).run_in_full_precision(int)):
        assert read_settings() == before


def test_private_getters_agree_with_the_public_ones(x, way):
    assert nn.affine._get_matmul_precision(True) == flags.cuda.matmul.fp32_precision
    assert nn.affine._get_matmul_precision(False) == flags.mkldnn.matmul.fp32_precision
    with torch.autocast(x.device.type):
        assert nn.affine._is_autocast_enabled()
    assert not nn.affine._is_autocast_enabled()


def test_two_threads_fit_at_once(x, force_solver):
    force_solver("covariance")
    torch.set_float32_matmul_precision("medium")
    before = read_settings()

    def fit(seed):
        rows = x + torch.from_numpy(generate_gaussian(1, 64, seed)).to(x)
        with torch.autocast(x.device.type), Products() as products:
            return nn.PCA(5).fit(rows), rows, products.lowered

    with ThreadPoolExecutor(2) as pool:
        for module, rows, lowered in list(pool.map(fit, range(12))):
            assert not lowered
            assert_exact(module.to_estimator(), rows)
    assert read_settings() == before


def test_settings_stay_readable_during_a_fit(x, way):
    """Other threads, a compiler among them, read the old interface, which can raise."""
    readable = [entry != "raises" for entry in read_settings()]
    inside = get_backend(x).run_in_full_precision(read_settings)
    assert all(now != "raises" for now, was in zip(inside, readable, strict=True) if was)


def test_default_dtype_and_device_change_nothing(x):
    expected = compute_all_results(x)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = compute_all_results(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(actual, expected)
