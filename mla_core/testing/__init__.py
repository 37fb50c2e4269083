"""Fixtures and measures for the tests, the benchmarks and plugin authors."""
