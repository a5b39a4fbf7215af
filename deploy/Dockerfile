# One image for the server and the labs. From the repository's root: docker build -f deploy/Dockerfile -t fedleaf .
FROM python:3.11-slim

# PyTorch's CPU build comes first, since its usual one for Linux brings 4 GB of CUDA.
RUN pip install --no-cache-dir torch torchvision --index-url https://download.pytorch.org/whl/cpu

# The dependencies have a layer of their own, so that a change to the code downloads none of them again.
COPY pyproject.toml /source/
RUN python -c "import tomllib; print(*tomllib.load(open('/source/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > /source/requirements.txt
RUN pip install --no-cache-dir -r /source/requirements.txt
COPY . /source
RUN pip install --no-cache-dir --no-deps /source

# This user must be able to read the photos.
ARG PHOTOS_UID=1000
RUN useradd --create-home --non-unique --uid "$PHOTOS_UID" fedleaf \
    && install -d -o fedleaf -m 700 /data /invite /invites/north /invites/south /invites/east
USER fedleaf
ENV HF_HOME=/data/downloads
ENTRYPOINT ["fedleaf"]
