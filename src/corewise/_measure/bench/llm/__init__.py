"""Measures latency and throughput over a sweep of settings and workloads, here or against a server."""
