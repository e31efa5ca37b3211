# From the repository's root: docker build -f docker/Dockerfile -t opserve .
# BASE needs Python 3.11 or newer, with venv.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN python3 -m venv /opt/opserve
COPY . /src
# With EXTRAS=ray, the image serves as a front and as a node of a cluster.
ARG EXTRAS=
RUN /opt/opserve/bin/pip install --quiet --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}"
RUN /opt/opserve/bin/opserve warm --portable --datatype FP32
COPY docker/healthcheck.py /opt/opserve/

FROM ${BASE}
COPY --from=build /opt/opserve /opt/opserve
# Group 0 may write too, for platforms that pick their own user id.
RUN useradd --uid 10001 --gid 0 --no-create-home opserve \
    && install -d /models \
    && install -d -o 10001 -g 0 -m 775 /data /var/cache/opserve
ENV PATH=/opt/opserve/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/opserve \
    ORT_DISABLE_TELEMETRY=1 \
    OPSERVE_HOST=0.0.0.0 \
    OPSERVE_MODELS=/models \
    OPSERVE_LOG_FORMAT=json
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python3", "-I", "/opt/opserve/healthcheck.py"]
ENTRYPOINT ["opserve"]
CMD ["serve"]
