"""Makes calls under the recording driver."""

from tests.support.arrays import raw


def arguments(m=8, hidden=4096, dtype="bf16", **changes):
    """A good call to rmsnorm, but for `changes`."""
    given = {"x": raw(dtype, m, hidden), "weight": raw(dtype, hidden), "out": raw(dtype, m, hidden)}
    return {**given, "stream": 5, **changes}


def twice(driver, kernel, *args, **kwargs):
    """The second call is the native launcher's own, and must match the first."""
    kernel(*args, **kwargs)
    first = driver.launches()
    kernel(*args, **kwargs)
    assert driver.launches() == first
    return first
