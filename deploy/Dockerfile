# Built from the repository's root, by `docker compose build`.
FROM python:3.11.13-slim-bookworm AS base
ENV PATH=/opt/couchside/bin:$PATH \
    PIP_CONSTRAINT=/opt/constraints.txt \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    HOME=/tmp
COPY deploy/constraints.txt /opt/constraints.txt
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN groupadd --gid 10001 couchside \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home --no-log-init couchside \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/couchside /exchange \
    && python -m venv /opt/couchside

# The scanner and the planning system of the test profile.
FROM base AS peer
# Debian's archive keeps only a package's current version, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends dcmtk \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir pynetdicom==3.0.4
COPY --chmod=644 tests/integration/planning_system.py /opt/planning_system.py
USER 10001:10001

# Torch, of several GB, has a layer of its own, so that a change of our code rebuilds little.
FROM base AS couchside
RUN pip install --no-cache-dir torch==2.13.0
RUN --mount=target=/source pip install --no-cache-dir /source
USER 10001:10001
WORKDIR /tmp
EXPOSE 11112 8080
CMD ["couchside", "--help"]

FROM couchside AS gpu
USER 0:0
RUN pip install --no-cache-dir cupy-cuda13x==14.3.0
USER 10001:10001
