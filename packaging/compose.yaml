# RELAYD_HOSTNAME=relay.example.com docker compose -f packaging/compose.yaml up -d
name: relayd
services:
  relayd:
    build: ..
    image: relayd
    restart: unless-stopped
    # A port mapping can hide clients' addresses from STUN, and costs CPU for every packet.
    network_mode: host
    environment:
      RELAYD_HOSTNAME: ${RELAYD_HOSTNAME:?set it to the name or address at which clients reach this host}
      RELAYD_CONTROL_URL: ${RELAYD_CONTROL_URL:-}
      TS_AUTHKEY: ${TS_AUTHKEY:-}
      # Docker's seccomp profile denies io_uring.
      RELAYD_IO: epoll
    volumes:
      - state:/var/lib/relayd
    read_only: true
    cap_drop: [ALL]
    cap_add: [NET_BIND_SERVICE]
    ulimits:
      nofile: 262144
volumes:
  state:
