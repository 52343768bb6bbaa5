"""The tests. The first seven folders mirror the source.

kernels/        kvcairn_kernels
client/         kvcairn
node/           kvcairn_node
connectors/     kvcairn_connectors, in real vLLM, SGLang and LMCache
engine/         kvcairn_engine
operator/       kvcairn_operator
cli/            kvcairn_cli
compatibility/  stored data that must always open, and the handshake
system/         the project as a whole
support/        helpers and fixtures
conftest.py     options, and the fixtures for one node
"""
