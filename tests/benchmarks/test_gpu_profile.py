from benchmarks.gpu_profile import Kernel, summary


def test_kernels_that_overlap_leave_no_gap():
    spans = [(10, 14, "a"), (11, 12, "b"), (13, 15, "a"), (17, 20, "c")]
    assert summary([Kernel(*each) for each in spans]) == (0.2, [("a", 0.6), ("c", 0.3), ("b", 0.1)])
