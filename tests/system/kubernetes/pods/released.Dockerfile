# The operator and the node of the release that the tests upgrade from: its own code, on today's dependencies.
ARG BASE=python:3.11-slim
ARG OPERATOR

# As in the Dockerfile, so that the layer is shared.
FROM --platform=$BUILDPLATFORM ${BASE} AS compiler
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends gcc libc6-dev \
    && (python -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null \
        || apt-get install -y -qq --no-install-recommends python3-dev)
COPY --from=released . /source
RUN pip wheel --quiet --no-deps --wheel-dir /dist /source

FROM ${OPERATOR}
USER 0
COPY --from=compiler /dist /opt/build/released
RUN pip install --quiet --no-deps --force-reinstall /opt/build/released/*.whl
USER 65532:65532
