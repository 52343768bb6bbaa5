# Targets: node, operator, node-cuda, engine and client. `make images` builds them all.
ARG BASE=python:3.11-slim

# Wheels to prefer to the package index's, if given with --build-context wheels=DIR.
FROM scratch AS wheels
COPY LICENSE /

FROM --platform=$BUILDPLATFORM ${BASE} AS compiler
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends gcc libc6-dev \
    && (python -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null \
        || apt-get install -y -qq --no-install-recommends python3-dev)

# All that runs is the builder's own, so another architecture needs no emulator.
FROM compiler AS target-compiler
ARG TARGETARCH
COPY scripts/build-wheel /usr/local/bin/
RUN build-wheel --install-tools $TARGETARCH

FROM target-compiler AS build
ARG TARGETARCH
COPY . /source
RUN build-wheel $TARGETARCH /source /dist

FROM build AS client-files
RUN python -m zipfile -e /dist/*.whl /all && mkdir -p /client/opt/kvcairn-client /client/bin \
    && cp -R /all/kvcairn /all/kvcairn_kernels /all/kvcairn_connectors /all/kvcairn-*.dist-info /client/opt/kvcairn-client \
    && cp $(find /busybox -type f -path '*/bin/busybox') /client/bin/sh && ln -s sh /client/bin/cp \
    && cp /busybox/usr/share/doc/busybox-static/copyright /client/busybox-copyright

# What the webhook copies into an engine's pod: our package with no dependencies, and a static shell.
FROM scratch AS client
COPY --from=client-files /client /
ENV PATH=/bin
USER 65532:65532

# Dependencies have layers of their own, so a change to the code rebuilds and pulls little.
# Our wheel is copied and not mounted: buildah would reuse the layer of an older one.
FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN useradd --uid 65532 --create-home kvcairn
COPY pyproject.toml scripts/requirements.py /opt/build/
RUN python /opt/build/requirements.py | xargs -d '\n' pip install --quiet

FROM base AS operator
RUN python /opt/build/requirements.py operator | xargs -d '\n' pip install --quiet
COPY --from=build /dist /opt/build/dist
RUN pip install --quiet --no-deps /opt/build/dist/*.whl
USER 65532:65532
ENTRYPOINT ["python", "-m", "kvcairn_operator"]

# NIXL, for RDMA. Its wheel asks for torch, and has kernels for experts, neither of which a node uses.
FROM base AS node-base
RUN python /opt/build/requirements.py nixl | xargs -d '\n' pip install --quiet --no-deps \
    && rm -r "$(python -c 'import nixl_cu12; print(nixl_cu12.__path__[0])')"/../nixl_ep_cu12

FROM node-base AS node-cuda
RUN python /opt/build/requirements.py cuda12 | xargs -d '\n' pip install --quiet
COPY --from=build /dist /opt/build/dist
RUN pip install --quiet --no-deps /opt/build/dist/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["kvcairn"]

FROM base AS engine
# More for pip, such as a torch version.
ARG PINS=
RUN --mount=from=wheels,target=/wheels \
    python /opt/build/requirements.py engine | xargs -d '\n' pip install --quiet --find-links /wheels ${PINS}
COPY --from=build /dist /opt/build/dist
RUN pip install --quiet --no-deps /opt/build/dist/*.whl
USER 65532:65532
ENTRYPOINT ["kvcairn"]

FROM node-base AS node
COPY --from=build /dist /opt/build/dist
RUN pip install --quiet --no-deps /opt/build/dist/*.whl
USER 65532:65532
ENTRYPOINT ["kvcairn"]
