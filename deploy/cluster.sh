#!/bin/sh
# A Dask cluster for chunkseg on several hosts. Every connection uses TLS, and needs the cluster's key.
set -eu

usage() {
    cat >&2 <<USAGE
usage: $0 keys                       generate the key, once; then copy its directory to every host
       $0 scheduler HOST [OPTIONS]   listen at tls://HOST:8786
       $0 worker HOST [OPTIONS]      work for that scheduler; options are those of 'dask worker'
       $0 client COMMAND...          run a command, such as chunkseg ... --scheduler tls://HOST:8786
The key is in \$CHUNKSEG_KEYS, by default ~/.chunkseg-keys.
USAGE
    exit 2
}

[ $# -ge 2 ] || [ "${1:-}" = keys ] || usage
role=$1
shift
keys=${CHUNKSEG_KEYS:-$HOME/.chunkseg-keys}

if [ "$role" = keys ]; then
    if [ -e "$keys/tls.key" ] || [ -e "$keys/tls.crt" ]; then
        echo "$keys has a key already. Remove it first, or set CHUNKSEG_KEYS." >&2
        exit 2
    fi
    umask 077
    mkdir -p "$keys"
    exec openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 \
        -subj /CN=chunkseg -keyout "$keys/tls.key" -out "$keys/tls.crt"
fi
if [ ! -r "$keys/tls.key" ]; then
    echo "$keys/tls.key cannot be read. Run '$0 keys' on one host, and copy that directory here." >&2
    exit 2
fi

export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
export DASK_DISTRIBUTED__COMM__TLS__CA_FILE="$keys/tls.crt"
for component in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${component}__CERT=$keys/tls.crt"
    export "DASK_DISTRIBUTED__COMM__TLS__${component}__KEY=$keys/tls.key"
done

# Dashboards have no login, so they stay on loopback.
case $role in
    scheduler) exec dask scheduler --protocol tls --port 8786 --dashboard-address 127.0.0.1:8787 --host "$@" ;;
    worker)
        host=$1
        shift
        exec dask worker "tls://$host:8786" --nthreads 1 --no-dashboard --dashboard-address 127.0.0.1:0 "$@"
        ;;
    client) exec "$@" ;;
    *) usage ;;
esac
