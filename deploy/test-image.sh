#!/usr/bin/env bash
# Builds the Dockerfile, then gets text from /generate and a verdict from the verifier inside the image.
# Without a Docker engine it uses buildah, as root, on a base made by debootstrap.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
container=
chmod 755 "$work"
xz --decompress --stdout tests/hlo/dumps/xla_prefill.mlir.xz >"$work/dump.mlir"
cat >"$work/check.sh" <<'CHECK'
set -eu
test "$(id -u)" != 0
if command -v c++; then echo "the image has a compiler"; exit 1; fi
python -m hlo.verify /check/dump.mlir
hloserve serve --host 127.0.0.1 --port 8123 &
python - <<'PYTHON'
import json, time, urllib.request
for attempt in range(600):
    try:
        info = json.load(urllib.request.urlopen("http://127.0.0.1:8123/info"))
        break
    except OSError:
        time.sleep(1)
body = json.dumps({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}}).encode()
reply = json.load(urllib.request.urlopen("http://127.0.0.1:8123/generate", body))
print(info["kernels"], reply)
assert "Paris" in reply["generated_text"] and info["kernels"] != "plain XLA"
PYTHON
kill -TERM $!
wait $!
test -n "$(ls /models/compiled/tuned)"
CHECK

if docker info >/dev/null 2>&1; then
  trap 'rm -rf "$work"' EXIT
  docker build --tag hloserve .
  docker run --rm --volume "$work:/check:ro" --entrypoint sh hloserve /check/check.sh
  exit
fi

export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
trap '[ -z "$container" ] || buildah rm "$container" >/dev/null; rm -rf "$work"' EXIT
if ! buildah inspect --type image hloserve-base >/dev/null 2>&1; then
  debootstrap --variant=minbase --include=ca-certificates bookworm "$work/base"
  # The base trusts what this machine trusts, so that the build works behind the same proxies.
  cp -r /usr/local/share/ca-certificates "$work/base/usr/local/share/"
  chroot "$work/base" update-ca-certificates
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$work/base" /
  bundle=/etc/ssl/certs/ca-certificates.crt
  buildah config --env PATH=/usr/sbin:/usr/bin --env SSL_CERT_FILE=$bundle --env PIP_CERT=$bundle "$container"
  buildah commit --quiet --rm "$container" hloserve-base
fi
container=
buildah build --format docker --build-arg BASE_IMAGE=localhost/hloserve-base --tag hloserve .
container=$(buildah from localhost/hloserve)
mapfile -t hub < <(env | sed -n 's/^HF_HUB_/--env=&/p')
buildah run "${hub[@]}" --volume "$work:/check:ro" "$container" sh /check/check.sh
