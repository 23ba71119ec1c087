#!/bin/sh
# Write this site's passwords, certificate and first settings into the working folder.
# A file that exists is left as it is.
set -eu

host=${1:-}
case $host in
    "" | -* | *[!A-Za-z0-9.-]*)
        echo "usage: deploy/setup.sh HOST [TIME_ZONE]" >&2
        echo "HOST is this machine's name or IPv4 address, as browsers will reach it." >&2
        exit 2 ;;
    *[!0-9.]*) name=DNS:$host ;;
    *) name=IP:$host ;;
esac

# Scanners write local times with no zone, and a container's own is UTC.
zone=${2:-$(readlink /etc/localtime | sed 's|.*zoneinfo/||')}
if [ ! -f "/usr/share/zoneinfo/$zone" ]; then
    echo "Error: '$zone' is no time zone: give the scanners' one, such as Europe/Oslo, after the host" >&2
    exit 2
fi

umask 077
if [ ! -e .env ]; then
    postgres=$(openssl rand -hex 24)
    redis=$(openssl rand -hex 24)
    printf 'POSTGRES_PASSWORD=%s\nREDIS_PASSWORD=%s\nTZ=%s\n' "$postgres" "$redis" "$zone" > .env
fi

# site/ shuts this host's other users out. Only site/etc is mounted, and the containers' user must read it.
mkdir -p site/etc
chmod 700 site
cd site/etc
if [ ! -e page.key ] && [ ! -e page.crt ]; then
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 825 -subj /CN=Couchside \
        -addext "subjectAltName=$name,DNS:localhost,IP:127.0.0.1" -addext extendedKeyUsage=serverAuth \
        -addext basicConstraints=critical,CA:FALSE -keyout page.key -out page.crt
fi
if [ ! -e couchside.toml ]; then
    cat > couchside.toml <<EOF
# docs/settings.md has every setting. docker-compose.yml sets the ports, folders, database and broker.
public_url = "https://$host:8080"

# The listener does not start until this names someone: ["LINAC1@192.0.2.10", "ARIA@192.0.2.20"]
allowed_senders = []

# [destinations.eclipse]
# address = "ARIA@aria.example:104"
EOF
fi
chmod -R a+rX .
echo "Now name your scanners and destinations in site/etc/couchside.toml."
