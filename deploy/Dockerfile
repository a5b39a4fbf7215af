# One image for the server and the labs. From the repository's root: docker build -f deploy/Dockerfile -t fedleaf .
FROM python:3.11-slim
COPY . /source
RUN pip install --no-cache-dir /source
RUN useradd --create-home fedleaf && install -d -o fedleaf -m 700 /data /invite /invites/north /invites/south /invites/east
USER fedleaf
ENV HF_HOME=/data/downloads
ENTRYPOINT ["fedleaf"]
