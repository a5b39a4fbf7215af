# A trial on one machine: a server and three labs, whose photos are in $PHOTOS/north, south and east.
#   PHOTOS=/path/to/photos docker compose -f deploy/compose.yaml up --build
#   docker compose -f deploy/compose.yaml cp north:/data/home/model.onnx .
name: fedleaf

x-fedleaf: &fedleaf
  build: { context: .., dockerfile: deploy/Dockerfile }
  depends_on:
    setup: { condition: service_completed_successfully }
  restart: on-failure:3

x-lab: &lab
  <<: *fedleaf
  command: [client, join, /invite/invite, --photos, /photos, --home, /data/home]

services:
  setup:
    build: { context: .., dockerfile: deploy/Dockerfile }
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
    volumes: ["north:/data", "north-invite:/invite:ro", "${PHOTOS:-./photos}/north:/photos:ro"]
  south:
    <<: *lab
    volumes: ["south:/data", "south-invite:/invite:ro", "${PHOTOS:-./photos}/south:/photos:ro"]
  east:
    <<: *lab
    volumes: ["east:/data", "east-invite:/invite:ro", "${PHOTOS:-./photos}/east:/photos:ro"]

volumes:
  server:
  north:
  south:
  east:
  north-invite:
  south-invite:
  east-invite:
