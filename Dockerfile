FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin relayd && strip target/release/relayd

FROM debian:bookworm-slim
COPY --from=build /src/target/release/relayd /usr/bin/relayd
# The file's capability lets a user who is not root have port 443. The container must keep NET_BIND_SERVICE.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libcap2-bin \
    && rm -rf /var/lib/apt/lists/* \
    && setcap cap_net_bind_service=+ep /usr/bin/relayd \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/relayd
USER 10001:10001
ENV RELAYD_STATE_DIR=/var/lib/relayd
VOLUME /var/lib/relayd
EXPOSE 443/tcp 3478/udp 7777/udp
HEALTHCHECK CMD ["relayd", "status"]
ENTRYPOINT ["relayd"]
