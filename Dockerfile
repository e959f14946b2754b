FROM python:3.11-slim AS build
RUN python -m venv /opt/agentaudit
COPY . /source
RUN /opt/agentaudit/bin/pip install --no-cache-dir "/source[all]"

FROM python:3.11-slim
COPY --from=build /opt/agentaudit /opt/agentaudit
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home audit \
    && install -d -o audit -g audit \
        /data /keys/private /keys/public /secrets/postgres /secrets/redis
ENV PATH=/opt/agentaudit/bin:$PATH AUDIT_DATA_DIR=/data PYTHONUNBUFFERED=1
USER 10001:10001
CMD ["agentaudit", "--help"]
