"""The native executor's keying and packing, with real compiled kernels and a stand-in driver."""

import concurrent.futures
import struct
import weakref
from operator import attrgetter

import pytest
import torch
from stand_in import CONTEXT, STREAM, RecordingDriver

from steadfuse.runtime import python_executor
from steadfuse.runtime.native import NativeExecutor
from steadfuse.runtime.plan import Output

pytestmark = [pytest.mark.launcher, pytest.mark.compiler]
define, affine_kernel = attrgetter("define", "affine_kernel")(pytest.importorskip("toys"))
CAPACITY = 8


@pytest.fixture
def driver():
    return RecordingDriver()


@pytest.fixture
def toys(driver):
    return define(NativeExecutor(driver, CAPACITY), ["CPU"])


def pack(codes, *values):
    values = [v.data_ptr() if isinstance(v, torch.Tensor) else v for v in values]
    return [struct.pack(code, value) for code, value in zip(codes, values, strict=True)]


def test_packing(toys, driver):
    for factor, offset in [(0.1, -5), (-3.0, 2**40)]:
        x, bias = torch.zeros(600)[::3], torch.zeros(200)
        out = toys.affine(x, bias, factor, offset)
        launch = driver.launches.pop()
        assert launch[:4] == ("affine_kernel", (4, 1, 1), (128, 1, 1), STREAM)
        assert launch.params == pack("PPPifqifPP", out, x, bias, 200, factor, offset, 3, 0, 0, 0)
    assert toys.planned == [200]


def test_an_absent_tensor_is_no_parameter(toys, driver):
    x = torch.zeros(10)
    out = toys.affine(x)
    assert driver.launches[0].params == pack("PPifqifPP", out, x, 10, 1, 0, 1, 0, 0, 0)


def test_large_sizes_are_64_bit(toys, driver):
    x = torch.zeros(1).as_strided((1,), (2**33,))
    toys.affine(x)
    assert driver.launches[0].params[5:6] == pack("q", 2**33)


def test_scratch_links_several_launches(toys, driver):
    x = torch.zeros(10)
    outputs = toys.two_steps(x, 7)
    first, *rest = (launch.params for launch in driver.launches)
    assert [first[1], first[6]] == pack("Pf", x, 7)
    assert [params[0] for params in rest] == pack("PP", *outputs)
    assert [params[1] for params in rest] == [first[0]] * 2
    assert first[0] not in pack("PPP", x, *outputs)


def test_descriptors_get_scratch(toys, driver):
    toys.negate(torch.zeros(100, 64))
    assert [bool(any(word)) for word in driver.launches[0].params[-2:]] == [True, False]


def test_in_place(toys, driver):
    x = torch.zeros(10)
    toys.scale_(x, 2.0)
    assert driver.launches[0].params[:2] == pack("PP", x, x)
    assert x._version == 1


def test_an_empty_call_launches_nothing(toys, driver):
    assert toys.affine(torch.zeros(0)).shape == (0,)
    assert not driver.launches


def test_what_makes_a_new_plan(toys):
    base = torch.zeros(64)
    calls = [
        (base[:8], torch.float32, False, None),
        (base[:9], torch.float32, False, None),  # Size
        (base[:16:2], torch.float32, False, None),  # Stride
        (base[1:9], torch.float32, False, None),  # Alignment
        (base[:8].half(), torch.float32, False, None),
        (base[:8], torch.float16, False, None),
        (base[:8], torch.float32, True, None),
        (base[:8], torch.float32, False, 0.5),
    ]
    for count, args in enumerate(calls, 1):
        assert toys.cast(*args).dtype == args[1]
        assert len(toys.planned) == count
    for args in [*calls, (base[4:12], torch.float32, False, None)]:
        toys.cast(*args)
    assert len(toys.planned) == len(calls)


def test_the_cache_drops_the_least_recently_used(toys, driver):
    sizes = list(range(1, CAPACITY + 1))
    for n in [*sizes, 1, 100, 1, 3, 2]:
        toys.affine(torch.zeros(n))
    assert toys.planned == [*sizes, 100, 2]
    assert len(driver.kernels[1:]) == 1


def test_threads_that_evict_each_others_plans(toys, driver):
    sizes = [1 + i * 7 % (3 * CAPACITY) for i in range(2000)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda n: toys.affine(torch.zeros(n)), sizes))
    assert [len(out) for out in outputs] == sizes
    launched = {(launch.params[0], launch.params[2]) for launch in driver.launches}
    assert launched == {tuple(pack("Pi", out, len(out))) for out in outputs}


def test_another_device_is_made_current_for_the_launch(toys, driver):
    toys.affine(torch.zeros(10))
    driver.current_device = 3
    toys.affine(torch.zeros(10))
    assert [launch.contexts for launch in driver.launches] == [[], [CONTEXT]]
    assert not driver.pushed


def test_a_failed_launch(toys, driver):
    driver.current_device, driver.launch_error = 3, 700
    with pytest.raises(RuntimeError, match="CUDA error: a made-up fault"):
        toys.affine(torch.zeros(10))
    assert not driver.pushed


def test_a_planners_error_keeps_its_type_and_prints_nothing(toys, capfd):
    with pytest.raises(ValueError, match=r"^x must be a vector, got shape \[2, 3\]$"):
        toys.affine(torch.zeros(2, 3))
    with pytest.raises(RuntimeError, match="ValueError: x must be a vector"):
        toys.ops.affine(torch.zeros(2, 3))
    with pytest.raises(TypeError, match="x must be a tensor"):
        toys.affine(None, torch.zeros(3))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("grid", "changes", "kind", "message"),
    [
        (1, {"num_wraps": 8}, TypeError, "lack the keywords"),
        (1, {"BLOCK": 3}, Exception, "power of 2"),
        (2**32 + 5, {}, ValueError, "too large"),
    ],
)
def test_mistakes_in_a_planner(toys, grid, changes, kind, message):
    def launches(plan, x):
        args = {"out": x, "x": x, "bias": None, "n": 1, "factor": 1.0, "offset": 0}
        plan.launch(affine_kernel, (grid,), **args, constants=(1, 0.0), **{"BLOCK": 4} | changes)

    op = toys.registry.planned(
        "bad(Tensor x) -> ()", outputs=lambda x: [], launches=launches, reference=None
    )
    with pytest.raises(kind, match=message):
        op(torch.zeros(1))


def test_an_error_keeps_its_cause(toys):
    def outputs(x):
        raise ValueError("outer") from KeyError("inner")

    op = toys.registry.planned(
        "bad(Tensor x) -> ()", outputs=outputs, launches=None, reference=None
    )
    with pytest.raises(ValueError, match="outer") as caught:
        op(torch.zeros(1))
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_failed_allocation_gives_pytorchs_own_error(toys):
    op = toys.registry.planned(
        "huge(Tensor x) -> Tensor",
        outputs=lambda x: [Output((2**58,), x.dtype)],
        launches=lambda plan, x: None,
        reference=None,
    )
    with pytest.raises(RuntimeError, match="allocate"):
        op(torch.zeros(1))


@pytest.mark.parametrize("fails", [False, True])
def test_no_tensor_is_leaked(toys, driver, fails):
    x, bias = torch.zeros(10), torch.zeros(10)
    if fails:
        driver.launch_error = 1
        with pytest.raises(RuntimeError):
            toys.affine(x, bias)
    else:
        output = weakref.ref(toys.affine(x, bias))
        assert output() is None
    assert (x._use_count(), bias._use_count()) == (1, 1)


@pytest.mark.parametrize("report", [lambda sizes: None, lambda sizes: [*sizes, 8]])
def test_an_unconfirmed_layout_is_never_launched(toys, driver, report, monkeypatch):
    handed_over = []
    monkeypatch.setattr(python_executor, "prepare", lambda plan: handed_over.append)
    driver.report_sizes = report
    x = torch.zeros(10)
    out = toys.affine(x, None, 0.5, -4)
    assert not driver.launches
    assert handed_over == [[x.data_ptr(), 0, 0.5, -4, out.data_ptr()]]
