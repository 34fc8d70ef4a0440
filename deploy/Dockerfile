# From the repository's root: docker build -f deploy/Dockerfile -t mfud .
#
# The base has glibc because NVML is loaded at run time, and is Debian because NVIDIA's runtime knows its layout.
ARG BASE=debian:bookworm-slim

FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked && cp target/release/mfud /mfud

FROM ${BASE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /mfud /usr/local/bin/mfud
# The second is where some device plugins mount the driver's libraries.
ENV MFUD_LISTEN=0.0.0.0:9638 LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 9638
ENTRYPOINT ["/usr/local/bin/mfud"]
CMD ["serve"]
