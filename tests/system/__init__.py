"""Tests of the project as a whole.

simulation/         clusters under seeded faults, in one process
soak/               real processes under faults
fuzz/               the parsers
kubernetes/         the chart and the operator on a real cluster
gpu/                vLLM on a GPU
install/            installing from a wheel and from git
test_benchmarks.py  the benchmarks at tiny sizes
test_docs.py        the manual's links
test_extending.py   adding a tier and a transport
test_layout.py      the size and the list of each package
"""
