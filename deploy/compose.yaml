# A trial on one machine: a server and three labs, whose photos are in $PHOTOS/north, south and east.
#   PHOTOS=/path/to/photos PHOTOS_UID=$(id -u) docker compose -f deploy/compose.yaml up --build
#   docker compose -f deploy/compose.yaml cp north:/data/home/model.onnx .
# PHOTOS is by default the folder `photos` in the repository's root. Give it in full: Compose starts a relative path
# from deploy/. The containers run as PHOTOS_UID, a user who can read the photos; keep it once the volumes exist.
name: fedleaf

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args: { PHOTOS_UID: "${PHOTOS_UID:-1000}" }

x-photos: &photos
  type: bind
  target: /photos
  read_only: true
  bind: { create_host_path: false }

x-fedleaf: &fedleaf
  build: *build
  depends_on:
    setup: { condition: service_completed_successfully }
  restart: on-failure:3

x-lab: &lab
  <<: *fedleaf
  command: [client, join, /invite/invite, --photos, /photos, --home, /data/home]

services:
  setup:
    build: *build
    entrypoint: [sh, -ec]
    command:
      - |
        fedleaf server init /data/server --host server --port 8443
        for lab in north south east; do
          [ -e "/invites/$$lab/invite" ] || fedleaf server invite /data/server "$$lab" --out "/invites/$$lab/invite"
        done
    volumes:
      - server:/data
      - north-invite:/invites/north
      - south-invite:/invites/south
      - east-invite:/invites/east
  server:
    <<: *fedleaf
    command: [server, start, /data/server, --rounds, "${ROUNDS:-16}", --recipe, "${RECIPE:-default}"]
    volumes: ["server:/data"]
  north:
    <<: *lab
    volumes:
      - north:/data
      - north-invite:/invite:ro
      - { <<: *photos, source: "${PHOTOS:-../photos}/north" }
  south:
    <<: *lab
    volumes:
      - south:/data
      - south-invite:/invite:ro
      - { <<: *photos, source: "${PHOTOS:-../photos}/south" }
  east:
    <<: *lab
    volumes:
      - east:/data
      - east-invite:/invite:ro
      - { <<: *photos, source: "${PHOTOS:-../photos}/east" }

volumes:
  server:
  north:
  south:
  east:
  north-invite:
  south-invite:
  east-invite:
