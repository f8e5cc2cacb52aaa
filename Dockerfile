# `cargo xtask dist` makes the same image with no base image: it supplies `files` as a build context.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends musl-tools libcap2-bin
WORKDIR /src
COPY . .
RUN target=$(uname -m)-unknown-linux-musl \
    && rustup target add "$target" \
    && cargo build --release --locked --bin relayd --target "$target" \
    && packaging/image/files "target/$target/release/relayd" /files

FROM scratch AS files
COPY --from=build /files /

FROM scratch
COPY --from=files /root /
COPY --from=files --chown=10001:10001 /state /var/lib/relayd
USER 10001:10001
ENV RELAYD_STATE_DIR=/var/lib/relayd PATH=/usr/bin
VOLUME /var/lib/relayd
EXPOSE 443/tcp 3478/udp 7777/udp
HEALTHCHECK CMD ["relayd", "status"]
ENTRYPOINT ["relayd"]
