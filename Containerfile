# The server, on port 8000: see docs/server.md.
FROM python:3.13-slim AS wheel
COPY pyproject.toml README.md LICENSE /project/
COPY src /project/src
RUN pip wheel --no-deps --wheel-dir /wheel /project

FROM python:3.13-slim
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --only-binary :all: /wheel/*.whl \
    && useradd --create-home corewise \
    && install --directory --owner corewise /data
USER corewise
ENV HF_HOME=/data/hub COREWISE_CACHE=/data/cache
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["corewise", "serve", "--host", "0.0.0.0"]
