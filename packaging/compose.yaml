# RELAYD_HOSTNAME=relay.example.com TS_AUTHKEY=tskey-auth-... docker compose -f packaging/compose.yaml up -d
name: relayd
services:
  relayd:
    # `docker load` gives it this name. Without it, compose builds the same from the source.
    image: localhost/relayd:0.1.0
    build: ..
    restart: unless-stopped
    # A port mapping can hide clients' addresses from STUN, and costs CPU for every packet.
    network_mode: host
    environment:
      RELAYD_HOSTNAME: ${RELAYD_HOSTNAME:?set it to the name or address at which clients reach this host}
      # One of these must say who may use it, or it does not start.
      RELAYD_VERIFY_URL: ${RELAYD_VERIFY_URL:-}
      RELAYD_ADMIT_ANYONE: ${RELAYD_ADMIT_ANYONE:-}
      RELAYD_CONTROL_URL: ${RELAYD_CONTROL_URL:-}
      TS_AUTHKEY: ${TS_AUTHKEY:-}
    volumes:
      - state:/var/lib/relayd
    healthcheck:
      test: [CMD, relayd, status, --json]
    read_only: true
    cap_drop: [ALL]
    cap_add: [NET_BIND_SERVICE]
    ulimits:
      nofile: 262144
volumes:
  state:
