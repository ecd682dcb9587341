# Build from the repository's root:
#   docker build -f infra/Dockerfile -t runbreaker .                              edge, ledger, console and migrate
#   docker build -f infra/Dockerfile -t runbreaker:embedded --target embedded .   those, and `up` and `demo`

# The full image has the compiler that Faust needs where it ships no wheel, as on Arm.
FROM python:3.11-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /build
COPY requirements/runtime.txt requirements/runtime.txt
# chDB and its dependencies would be most of the image, and a cluster has a ClickHouse server instead.
RUN grep -vE '^(chdb|chdb-core|numpy|pandas|pyarrow)==' requirements/runtime.txt > requirements/cluster.txt \
 && python -m venv /opt/runbreaker \
 && /opt/runbreaker/bin/pip install --no-deps -r requirements/cluster.txt
COPY pyproject.toml README.md LICENSE ./
COPY schemas schemas
COPY streams streams
COPY services services
RUN /opt/runbreaker/bin/pip install --no-deps .

FROM build AS build-embedded
RUN /opt/runbreaker/bin/pip install --no-deps -r requirements/runtime.txt

FROM python:3.11-slim-bookworm AS runtime
LABEL org.opencontainers.image.title=runbreaker org.opencontainers.image.licenses=Apache-2.0
RUN groupadd --gid 10001 runbreaker \
 && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home --shell /usr/sbin/nologin runbreaker \
 && install -d -o 10001 -g 10001 /data
ENV PATH=/opt/runbreaker/bin:$PATH PYTHONUNBUFFERED=1 RUNBREAKER_HOST=0.0.0.0 RUNBREAKER_DATA=/data
ENV RUNBREAKER_LEDGER_PORT=8402
# By number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
WORKDIR /data
EXPOSE 8400 8401 8402
ENTRYPOINT ["runbreaker"]

FROM runtime AS embedded
COPY --from=build-embedded /opt/runbreaker /opt/runbreaker
VOLUME /data
CMD ["up"]

FROM runtime AS cluster
COPY --from=build /opt/runbreaker /opt/runbreaker
CMD ["--help"]
