from benchmarks import int4_matmul


def test_the_tiny_benchmark_checks_each_routing():
    records = int4_matmul.run(tiny=True)
    assert [(record["active"], record["ok"]) for record in records] == [(n, True) for n in (1, 4, 16, 64)]
